"""The three sources of a prepared dataset, each of which is read, partitioned into tasks and validated."""

import logging
from pathlib import Path

import pandas as pd

from rf_prompt_peft.data.manifests import find_protocols, open_manifests, read_clips, read_task_directories
from rf_prompt_peft.data.names import PROTOCOLS
from rf_prompt_peft.data.paths import describe_archives, find_enclosing_root, resolve_data_root
from rf_prompt_peft.data.prepared import PreparedDataset
from rf_prompt_peft.data.preparing.corpora import CORPORA, find_label_files, read_corpus
from rf_prompt_peft.data.preparing.paper import PAPER, fill_mechanisms, get_quotas, sample_pool
from rf_prompt_peft.data.preparing.protocols import build_protocols
from rf_prompt_peft.data.sampling import DEFAULT_SEED
from rf_prompt_peft.data.validation import check_audio_exists, check_duplicates, check_same_clips, check_tasks
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError
from rf_prompt_peft.labels import FAKE
from rf_prompt_peft.tables.columns import map_names, normalize_name
from rf_prompt_peft.utils.error_collector import ErrorCollector

logger = logging.getLogger(__name__)


def prepare_from_corpora(
    data_root: str | None, seed: int = DEFAULT_SEED, allow_missing: bool = False, require_audio: bool = True
) -> PreparedDataset:
    """Sample a pool with the paper's counts from the raw corpora, and build its protocols.

    Args:
        data_root: The directory that contains the corpora. Defaults to `$RFPROMPT_DATA_ROOT`.
        seed: The seed for sampling the pool and assigning real clips to tasks.
        allow_missing: Use the corpora that are present, instead of raising for the missing ones.
        require_audio: Check that the audio files exist.

    Returns:
        The validated protocols, not yet saved.

    Raises:
        DatasetError: A corpus is missing, or its label files are invalid or incomplete.
        InvalidArgumentError: `data_root` is unset or not a directory.
    """
    if (root := resolve_data_root(data_root)) is None:
        raise InvalidArgumentError("No source is set. Set `data_root` to the corpora, or set `manifests` or `pool`.")
    label_files = find_label_files(root)
    corpora, missing = [], []
    for corpus in CORPORA:
        if names := ", ".join(subset.label_files[0] for subset in corpus.subsets if subset not in label_files):
            missing.append(f"{corpus.title} is missing: found no {names} below {root}. Get {corpus.download_hint}.")
        else:
            corpora.append(corpus)
    if missing:
        missing[-1] += describe_archives(root, *sorted(root.glob("*/")))
    quotas = get_quotas([corpus.dataset for corpus in corpora])
    titles = ", ".join(corpus.title for corpus in corpora)
    with ErrorCollector() as errors:
        if allow_missing and corpora:
            for message in missing:
                logger.warning(message)
        else:
            errors.messages += missing
        if not corpora:
            errors.raise_if_any()
        rows = pd.concat([read_corpus(corpus, label_files, errors) for corpus in corpora], ignore_index=True)
        rows = fill_mechanisms(rows, errors, "To use them, list the clips with their mechanism in a `pool` file.")
        pool = sample_pool(rows, quotas, seed, errors)
        root = find_enclosing_root(pool["path"], root, errors, allow_other_root=True)
        protocols, skip_reasons = _partition_pool(pool, seed, require_audio, errors)
        if missing and protocols and not allow_missing:
            errors.hint = f"With `allow_missing`, {titles} would give a smaller pool for {', '.join(protocols)}."
    provenance = f"Sampled with seed {seed} from {titles}, to the counts of the paper's Table 5."
    if missing:
        names = ", ".join(sorted({mechanism for _, _, mechanism in quotas} - {""}))
        provenance += f" Corpora were missing, so this is a subset of the paper's pool, with the mechanisms {names}."
    return PreparedDataset(protocols, skip_reasons, root, provenance)


def prepare_from_manifests(
    manifests: str, data_root: str | None = None, require_audio: bool = True
) -> PreparedDataset:
    """Read the authors' protocols, keeping their tasks, splits and row order.

    Args:
        manifests: The authors' zip file, or the directory extracted from it.
        data_root: The base directory of the audio paths. Defaults to `$RFPROMPT_DATA_ROOT`, and then to the working
            directory.
        require_audio: Check that the audio files exist.

    Returns:
        The validated protocols, not yet saved.

    Raises:
        DatasetError: The manifests are missing or invalid, or the protocols list different clips.
        InvalidArgumentError: `data_root` is not a directory.
    """
    root = resolve_data_root(data_root) or Path.cwd()
    if not (directories := find_protocols(open_manifests(Path(manifests).expanduser()))):
        raise DatasetError(
            f"{manifests} contains no protocol directories such as protocol_5_rami. A directory of task directories "
            "needs no preparation: pass it to `rf-prompt train --dataset`."
        )
    with ErrorCollector() as errors:
        protocols = {name: read_task_directories(directory, root, errors) for name, directory in directories.items()}
        for name, rows in protocols.items():
            check_tasks(rows.assign(task=f"{name}/" + rows["task"]), errors)
            if not rows["task"].is_monotonic_increasing:
                errors.messages.append(f"{name}: task names must sort in task order. Pad their numbers with zeros.")
        check_same_clips(protocols, errors)
        clips = pd.concat(protocols.values())
        if require_audio:
            check_audio_exists(clips, errors)
        root = find_enclosing_root(clips["path"], root, errors, allow_other_root=False)
    skip_reasons = {name: "The manifests have no directory for it." for name in PROTOCOLS if name not in protocols}
    return PreparedDataset(protocols, skip_reasons, root, "Copied unchanged from manifests in the authors' layout.")


def prepare_from_pool(
    pool: str, data_root: str | None = None, seed: int = DEFAULT_SEED, require_audio: bool = True
) -> PreparedDataset:
    """Build the protocols from all clips of a CSV file, with one task per dataset or mechanism.

    Args:
        pool: A table with `utt_id`, `audio_path`, `label`, `dataset`, `generator`, `split` and, for generators that
            are not in the paper's Table 6, `mechanism`.
        data_root: The base directory of the audio paths. Defaults to `$RFPROMPT_DATA_ROOT`, and then to the table's
            directory.
        seed: The seed for assigning real clips to tasks.
        require_audio: Check that the audio files exist.

    Returns:
        The validated protocols, not yet saved.

    Raises:
        DatasetError: The table is invalid, or no protocol can be built from it.
        InvalidArgumentError: `data_root` is not a directory.
    """
    file, requested_root = Path(pool).expanduser().absolute(), resolve_data_root(data_root)
    root = requested_root or file.parent.resolve()
    with ErrorCollector() as errors:
        rows = read_clips(file, root, errors, "split", "dataset")
        if rows.empty:
            raise DatasetError(f"{file} lists no clips.")
        invalid_lines = [f"line {line}" for line in rows.index[rows["dataset"] == ""]]
        errors.add(f"{file}: rows with no dataset", invalid_lines, "Name each clip's source dataset.")
        for column in ("dataset", "mechanism"):
            # `VCTK` and `vctk` are one dataset, not two tasks. The paper's spelling takes precedence.
            names = [*sorted(rows[column].unique()), *PAPER[f"{column}_tasks"]]
            rows[column] = map_names(rows[column], {normalize_name(name): name for name in names})
        rows = fill_mechanisms(rows, errors, f"Give their rows a value in the mechanism column of {file.name}.")
        root = find_enclosing_root(rows["path"], root, errors, allow_other_root=requested_root is None)
        protocols, skip_reasons = _partition_pool(rows, seed, require_audio, errors)
    return PreparedDataset(protocols, skip_reasons, root, f"Partitioned with seed {seed} from a custom pool.")


def _partition_pool(
    pool: pd.DataFrame, seed: int, require_audio: bool, errors: ErrorCollector
) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
    """Validate `pool` and build its protocols. Each only adds a `task` column, so all contain the same clips."""
    check_duplicates(pool, errors)
    if require_audio:
        check_audio_exists(pool, errors)
    if ((pool["label"] == FAKE) & (pool["mechanism"] == "")).any():
        return {}, {}
    protocols, skip_reasons = build_protocols(pool, seed)
    if not protocols:
        errors.messages += [f"{name} cannot be built. {reason}" for name, reason in skip_reasons.items()]
    return protocols, skip_reasons
