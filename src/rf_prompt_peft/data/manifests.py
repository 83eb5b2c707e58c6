"""Manifests in the authors' layout, `[<protocol>/]<task>/{train,dev,eval}.csv`, in a directory or a zip file."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from rf_prompt_peft.data.names import PROTOCOLS, get_natural_sort_key, parse_protocol
from rf_prompt_peft.data.paths import describe_archives, resolve_paths
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.labels import REAL
from rf_prompt_peft.tables.columns import SPLIT_ALIASES, SPLITS, normalize_name
from rf_prompt_peft.tables.reader import ReadablePath, read_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

_SOURCE_COLUMNS = ("dataset", "generator", "mechanism")
_MANIFEST_NAME = re.compile(r"(.+?)\.[ct]sv(\.gz)?", re.IGNORECASE)


def open_manifests(path: Path) -> ReadablePath:
    if path.is_dir():
        return path
    if not path.exists():
        raise DatasetError(f"{path} does not exist. Check the path.")
    if not zipfile.is_zipfile(path):
        raise DatasetError(
            f"{path} is not a directory, a Parquet or metadata file, or a complete zip file of manifests. Extract an "
            "archive first. For a CSV file of clips, run `rf-prompt prepare --pool` first."
        )
    return zipfile.Path(path)


def find_protocols(directory: ReadablePath, max_depth: int = 2) -> dict[str, ReadablePath]:
    """Return the protocol directories in `directory`, or in the wrapper directories that extraction creates."""
    children = _list_subdirectories(directory)
    protocols = {name: child for child in children if (name := parse_protocol(child.name)) and _find_tasks(child)}
    if protocols or not max_depth or _find_manifests(directory) or _find_tasks(directory):
        return {name: protocols[name] for name in PROTOCOLS if name in protocols}
    return next(filter(None, (find_protocols(child, max_depth - 1) for child in children)), {})


def has_manifests(directory: ReadablePath) -> bool:
    return bool(_find_manifests(directory) or _find_tasks(directory) or find_protocols(directory))


def read_task_directories(
    directory: ReadablePath,
    data_root: Path | None,
    errors: ErrorCollector,
    splits: Collection[str] = SPLITS,
    require_dev: bool = True,
) -> pd.DataFrame:
    """Return one row per clip of `splits`, with its task, split and absolute path. `directory` may be the only task.

    Without `require_dev`, a task that has no dev manifest yields its train rows, from which the caller samples dev.
    """
    tasks = _find_tasks(directory) or [directory]
    if not _find_manifests(tasks[0]):
        hint = describe_archives(directory) if isinstance(directory, Path) else " If it holds a corpus, extract it."
        raise DatasetError(
            f"{directory} holds no tasks. Expected subdirectories with train.csv and eval.csv, audio in real/ and "
            f"fake/, a metadata.csv, Parquet files, or an ASVspoof corpus with its label files.{hint}"
        )
    files: dict[tuple[ReadablePath, str], ReadablePath | None] = {}
    for task in tasks:
        manifests = _find_manifests(task)
        sources = {
            "train" if split == "dev" and not require_dev and split not in manifests else split for split in splits
        }
        # The presence of dev rows tells the caller that train is complete.
        sources |= {"dev"} & manifests.keys() if "train" in splits else set()
        files |= {(task, split): manifests.get(split) for split in SPLITS if split in sources}
    missing_files = [str(task / f"{split}.csv") for (task, split), file in files.items() if not file]
    errors.add("Missing manifests", missing_files, "Add them, or remove their task directories.")
    if not any(files.values()):
        errors.raise_if_any()
    tables = []
    for (task, split), file in files.items():
        if file:
            rows = read_clips(file, data_root or Path(str(task)), errors).assign(task=task.name, split=split)
            if rows.empty:
                errors.messages.append(f"{file} lists no clips. Every split needs real and fake clips.")
            tables.append(rows)
    return pd.concat(tables, ignore_index=True)


def read_clips(file: ReadablePath, root: Path, errors: ErrorCollector, *extra_columns: str) -> pd.DataFrame:
    """Return the clips of a manifest or pool."""
    rows = read_table(file, errors, ("utt_id", "path", "label", *extra_columns), (*_SOURCE_COLUMNS, "speaker"))
    return fill_source_columns(rows).assign(path=resolve_paths(rows["path"], root))


def fill_source_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Set an unknown dataset, generator or mechanism, and the last two of a real clip, to an empty string."""
    rows = rows.assign(**{name: rows[name].fillna("") if name in rows else "" for name in _SOURCE_COLUMNS})
    for name in ("generator", "mechanism"):
        rows[name] = rows[name].mask((rows["label"] == REAL) | (rows[name] == "-"), "")
    return rows


def _list_subdirectories(directory: ReadablePath) -> list[ReadablePath]:
    children = (path for path in directory.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))
    return sorted(children, key=lambda child: get_natural_sort_key(child.name))


def _find_tasks(directory: ReadablePath) -> list[ReadablePath]:
    return list(filter(_find_manifests, _list_subdirectories(directory)))


def _find_manifests(directory: ReadablePath) -> dict[str, ReadablePath]:
    """Return each split's manifest under any alias, because an undetected task would be skipped silently."""
    manifests: dict[str, ReadablePath] = {}
    for file in directory.iterdir():
        if (match := _MANIFEST_NAME.fullmatch(file.name)) and (split := SPLIT_ALIASES.get(normalize_name(match[1]))):
            if split in manifests:
                raise DatasetError(f"{manifests[split]} and {file} both list the {split} split. Keep one of them.")
            manifests[split] = file
    return manifests
