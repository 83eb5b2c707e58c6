"""The conditions under which a run is comparable to the paper's reported values."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from rf_prompt_peft.data import Task
from rf_prompt_peft.data.names import DEFAULT_PROTOCOL, parse_protocol
from rf_prompt_peft.data.preparing.paper import PAPER, get_quotas
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.studies.study import Options
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.training import RunArguments
from rf_prompt_peft.utils.hub import split_revision

_BACKBONE_NUM_LAYERS = {
    "wav2vec2-xls-r-300m": 24,
    "wavlm-large": 24,
    "w2v-bert-2.0": 24,
    "wav2vec2-xls-r-1b": 48,
    "wav2vec2-xls-r-2b": 48,
}


def is_comparable_to_paper(options: Options, run: RunArguments, tasks: Sequence[Task], num_layers: int | None) -> bool:
    """Return whether `run` has the paper's pool, and the method, protocol and backbone of the cell's `options`."""
    backbone = _get_model_name(options.get("model_name_or_path") or RunArguments.model_name_or_path)
    protocol = parse_protocol(str(options.get("protocol") or DEFAULT_PROTOCOL))
    return (
        run.method == options.get("method", RunArguments.method)
        and _get_model_name(run.model_name_or_path) == backbone
        and (backbone, num_layers) in _BACKBONE_NUM_LAYERS.items()
        and (run.unique_fakes is None or "unique_fakes" in options)
        and not (run.augmentation_copies or run.all_windows)
        and parse_protocol(run.protocol or DEFAULT_PROTOCOL) == protocol
        and (_is_rami(tasks) if protocol == "rami" else _count_clips(tasks) == _get_paper_counts(PAPER["fakes"]))
    )


def _get_model_name(name_or_path: str) -> str:
    """Parse a Hub id, a local directory, or the Hub cache's `models--USER--NAME/snapshots/REVISION`."""
    path = PurePath(split_revision(name_or_path)[0].lower())
    return (path.parents[1] if path.parent.name == "snapshots" else path).name.rpartition("--")[2]


def _is_rami(tasks: Sequence[Task]) -> bool:
    """Identify the protocol by its clip counts, because plain task directories do not name it."""
    return [_count_clips([task]) for task in tasks] == [_get_paper_counts([mechanism]) for mechanism in PAPER["fakes"]]


def _count_clips(tasks: Sequence[Task]) -> Counter:
    return Counter(
        (clip.dataset, split, clip.label) for task in tasks for split in SPLITS for clip in set(getattr(task, split))
    )


def _get_paper_counts(mechanisms: Sequence[str]) -> Counter:
    """Return Table 5's clip counts for `mechanisms`, each of which gets an equal fraction of the real clips."""
    counts: Counter = Counter()
    for (dataset, split, mechanism), count in get_quotas(PAPER["dataset_tasks"]).items():
        if not mechanism:
            counts[dataset, split, REAL] = count * len(mechanisms) // len(PAPER["fakes"])
        elif mechanism in mechanisms:
            counts[dataset, split, FAKE] += count
    return counts
