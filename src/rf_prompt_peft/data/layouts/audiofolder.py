"""Audio files that are labeled by their class directories, or by a `metadata.csv` or In-the-Wild's `meta.csv`."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

import pandas as pd

from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.data.names import find_split, parse_class_name
from rf_prompt_peft.data.paths import resolve_paths
from rf_prompt_peft.data.splits import select_source_splits
from rf_prompt_peft.errors import DatasetError, InvalidAudioError
from rf_prompt_peft.tables.reader import read_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

_METADATA_NAMES = ("metadata.csv", "meta.csv")
_OPTIONAL_COLUMNS = ("split", "task", "dataset", "generator", "speaker")


def find_metadata_files(path: Path) -> list[Path]:
    """Return `path` if it is a metadata file, or else the least deep ones below it, outside class directories."""
    if path.is_file():
        return [path] if path.name.lower() in _METADATA_NAMES else []
    for depth in range(3):
        files = sorted(file for name in _METADATA_NAMES for file in path.glob("[!.]*/" * depth + name))
        if files := [file for file in files if not _find_labels(file.parent.relative_to(path))]:
            return files
    return []


def read_metadata_files(
    files: list[Path], root: Path, data_root: Path | None, splits: Collection[str], errors: ErrorCollector
) -> pd.DataFrame:
    """Return the listed clips. Without a `split` column, the directories below `root` determine the split."""
    file_splits = {file: find_split(file.parent.relative_to(root).parts) or "" for file in files}
    source_splits = select_source_splits(file_splits.values(), splits)
    tables = []
    for file in (file for file, split in file_splits.items() if split in source_splits):
        rows = read_table(file, errors, ("file", "label"), _OPTIONAL_COLUMNS)
        if rows.empty:
            raise DatasetError(f"{file} lists no clips.")
        paths = resolve_paths(rows["file"], file.parent)
        if data_root and not any(map(os.path.isfile, paths)):
            paths = resolve_paths(rows["file"], data_root)
        ids = "".join(f"{name}/" for name in file.parent.relative_to(root).parts) + rows.pop("file")
        if "split" not in rows:
            rows["split"] = [find_split(name.split("/")[:-1]) or "train" for name in ids.tolist()]
        tables.append(rows.assign(utt_id=ids, path=paths))
    return pd.concat(tables, ignore_index=True)


def read_class_directories(root: Path, errors: ErrorCollector) -> pd.DataFrame | None:
    """Return the clips in the class directories at any depth below `root`, or `None` if there are none."""
    try:
        files = [Path(file).relative_to(root) for file in find_audio_files(root)]
    except InvalidAudioError as error:
        if isinstance(error.__context__, OSError):
            raise DatasetError(str(error)) from error
        return None
    find_labels, clips, unlabeled_files = cache(_find_labels), [], []
    for file in (file for file in files if "__MACOSX" not in file.parts):
        if len(labels := find_labels(file.parent)) == 1:
            clips.append((file.as_posix(), str(root / file), *labels, find_split(file.parent.parts)))
        else:
            unlabeled_files.append(str(root / file))
    if not clips:
        return None
    errors.add("Audio files that are not in exactly one class", unlabeled_files, "Move each below real/ or fake/.")
    rows = pd.DataFrame(clips, columns=["utt_id", "path", "label", "split"])
    if rows["split"].notna().any():
        remedy = "Move each below train/, dev/ or eval/."
        errors.add("Audio files outside the split directories", rows["path"][rows["split"].isna()].tolist(), remedy)
    return rows.assign(split=rows["split"].fillna("train").astype("str"))


def _find_labels(directory: Path) -> set[int]:
    return {label for name in directory.parts if (label := parse_class_name(name)) is not None}
