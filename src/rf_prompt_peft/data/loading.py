"""Loading of a dataset's tasks from a path, the Hub or a `datasets` object."""

import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from rf_prompt_peft.data.card import list_data_files
from rf_prompt_peft.data.clips import Clip, Task
from rf_prompt_peft.data.hub import download_dataset
from rf_prompt_peft.data.layouts.arrow import list_dataset_shards, read_shards
from rf_prompt_peft.data.layouts.detection import read_layout
from rf_prompt_peft.data.manifests import (
    fill_source_columns,
    find_protocols,
    has_manifests,
    open_manifests,
    read_task_directories,
)
from rf_prompt_peft.data.names import get_natural_sort_key, parse_protocol, reject_protocol, select_protocol
from rf_prompt_peft.data.paths import resolve_data_root
from rf_prompt_peft.data.prepared import read_prepared_dataset
from rf_prompt_peft.data.sampling import DEFAULT_SEED
from rf_prompt_peft.data.splits import complete_splits
from rf_prompt_peft.data.validation import check_audio_exists, check_tasks
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.utils.error_collector import ErrorCollector
from rf_prompt_peft.utils.hub import is_hub_id

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


def load_tasks(
    dataset: "str | os.PathLike[str] | Dataset | DatasetDict",
    protocol: str | None = None,
    data_root: str | None = None,
    seed: int = DEFAULT_SEED,
    splits: Collection[str] = SPLITS,
) -> list[Task]:
    """Load and validate the tasks of a dataset.

    Args:
        dataset: A directory of task directories, the authors' manifests (zip file or directory), a prepared dataset,
            an audiofolder, a `metadata.csv` or `meta.csv`, Parquet files, an ASVspoof tree, a Hub id, or a `Dataset`
            or `DatasetDict` with an audio column and labels.
        protocol: The protocol to load, if `dataset` has several. Defaults to `rami`. For Parquet files, the directory
            of one configuration.
        data_root: The base directory of relative audio paths. Defaults to `$RFPROMPT_DATA_ROOT`, and then to the
            manifest's directory or the root that a prepared dataset records.
        seed: The seed for sampling a missing dev or eval split from train.
        splits: The splits to load and validate. The others are empty lists.

    Returns:
        The tasks in training order, with absolute audio paths.

    Raises:
        DatasetError: The dataset is missing or malformed, a split lacks a class, a clip is duplicated, or an audio
            file does not exist. The message lists all errors.
        InvalidArgumentError: `dataset` or `splits` is invalid, `protocol` is not in the dataset, or `data_root` is not
            a directory.
        FormatVersionError: A later release prepared the dataset.
        HubError: The dataset cannot be downloaded.
        OutputError: The disk is too full for the dataset's embedded audio.
    """
    if not splits or not set(splits) <= set(SPLITS):
        raise InvalidArgumentError(f"`splits` is {splits!r}. Pass a tuple of one or more of: {', '.join(SPLITS)}.")
    with ErrorCollector() as errors:
        rows = read_dataset(dataset, protocol, resolve_data_root(data_root), errors, seed, splits)
        check_tasks(rows, errors, splits)
        rows = rows[rows["split"].isin(splits)]
        check_audio_exists(rows, errors)
    return [
        Task(str(name), *(_create_clips(task_rows[task_rows["split"] == split]) for split in SPLITS))
        for name, task_rows in rows.groupby("task", sort=False)
    ]


def read_dataset(
    dataset: "str | os.PathLike[str] | Dataset | DatasetDict",
    protocol: str | None,
    data_root: Path | None,
    errors: ErrorCollector,
    seed: int = DEFAULT_SEED,
    splits: Collection[str] = SPLITS,
) -> pd.DataFrame:
    """Return one row per clip of `protocol`, with its task and split. It has at least the rows of `splits`."""
    if not isinstance(dataset, str | os.PathLike):
        reject_protocol(protocol, "`dataset`")
        rows = read_shards(list_dataset_shards(dataset), data_root or Path.cwd(), splits, errors)
        return complete_splits(_assign_tasks(rows, "dataset", errors), splits, seed)
    name, path = os.fspath(dataset), Path(dataset).expanduser()
    # Not resolved, because a file in the Hub cache is a link to a blob without a suffix.
    location = Path(os.path.abspath(path))  # noqa: PTH100
    task_name = location.parent.name if path.suffix.lower() == ".csv" else location.name.removesuffix(".parquet")
    # Without a namespace, a name that does not exist is a mistyped path.
    if is_remote := not path.exists() and "/" in name and is_hub_id(name):
        location = path = download_dataset(name, protocol)
    if (data_files := list_data_files(path)) is not None:
        return read_prepared_dataset(path, select_protocol(data_files, protocol, name), data_root, name, splits)
    if not (path.is_dir() and has_manifests(path)):
        if (clips := read_layout(location, name, protocol, data_root, splits, errors)) is not None:
            return complete_splits(_assign_tasks(clips, task_name, errors), splits, seed)
        if is_remote:
            raise DatasetError(f"The Hub dataset {name} is not prepared, and has no Parquet files or labeled audio.")
    directory = open_manifests(path.resolve())
    if protocols := find_protocols(directory):
        directory = select_protocol(protocols, protocol, name)
    elif protocol and (parse_protocol(str(protocol)) or protocol) != parse_protocol(directory.name):
        reject_protocol(protocol, name)
    rows = read_task_directories(directory, data_root, errors, splits, require_dev=False)
    return complete_splits(rows, splits, seed, optional_splits=("dev",))


def _assign_tasks(rows: pd.DataFrame, default_name: str, errors: ErrorCollector) -> pd.DataFrame:
    """Return `rows` in task order. Without a `task` column, they are one task named `default_name`."""
    tasks = rows["task"].fillna("") if "task" in rows else pd.Series(default_name or "dataset", rows.index)
    errors.add("Clips without a task", rows["utt_id"][tasks == ""].tolist(), "Fill the task column, or remove it.")
    errors.raise_if_any()
    ranks = {name: rank for rank, name in enumerate(sorted(tasks.unique(), key=get_natural_sort_key))}
    rows = fill_source_columns(rows).assign(task=tasks)
    return rows.sort_values("task", key=lambda names: names.map(ranks), kind="stable", ignore_index=True)


def _create_clips(rows: pd.DataFrame) -> list[Clip]:
    return list(map(Clip, *(rows[field.name].tolist() for field in fields(Clip))))
