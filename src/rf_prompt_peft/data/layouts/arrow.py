"""Parquet files and `datasets` objects with an audio column and labels. They are read as Arrow, without decoding."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from rf_prompt_peft.data.audio_files import materialize_audio
from rf_prompt_peft.data.names import find_split, parse_class_name, select_protocol
from rf_prompt_peft.data.paths import resolve_paths
from rf_prompt_peft.data.prepared import MAX_CLIPS
from rf_prompt_peft.data.splits import select_source_splits
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError, add_error_context
from rf_prompt_peft.tables.columns import COLUMN_ALIASES, PARSERS, normalize_name
from rf_prompt_peft.utils.error_collector import ErrorCollector
from rf_prompt_peft.utils.text import get_first_line

logger = logging.getLogger(__name__)

CACHE_DIRECTORY_NAME = "rf_prompt_audio"
_BATCH_SIZE = 64
_ALIASES = {name: COLUMN_ALIASES[name] for name in ("split", "task", "dataset", "generator", "speaker")} | {
    "label": (*COLUMN_ALIASES["label"], "labels", "class"),
    "utt_id": ("utt_id", "id", "utterance_id"),
    "audio": ("audio", *COLUMN_ALIASES["file"]),
}


class Shard(NamedTuple):
    """A Parquet file or a `Dataset`. `read_columns` yields Arrow batches of the named columns."""

    name: str
    split: str | None
    schema: pa.Schema
    row_count: int
    read_columns: Callable[[list[str]], Iterable[Any]]


def list_dataset_shards(dataset: Any) -> list[Shard]:
    """Return the splits of a `DatasetDict`, or a single `Dataset`."""
    from datasets import Dataset  # Deferred, because the import takes seconds.

    def read_columns(table: Dataset, columns: list[str]) -> Iterable[pa.Table]:
        return table.with_format("arrow", columns).iter(_BATCH_SIZE)

    tables = dataset if isinstance(dataset, Mapping) else {"dataset": dataset}
    if not tables or not all(isinstance(table, Dataset) for table in tables.values()):
        raise InvalidArgumentError(
            f"`dataset` is a {type(dataset).__name__}. Pass a path, a Hub id, or a Dataset or DatasetDict that is "
            "neither empty nor streamed."
        )
    return [
        Shard(
            str(name), _parse_split(str(name)), table.features.arrow_schema, len(table), partial(read_columns, table)
        )
        for name, table in tables.items()
    ]


def find_parquet_shards(path: Path, protocol: str | None, name: str) -> list[Shard]:
    """Return the Parquet files at `path`. If several directories hold some, `protocol` selects one."""
    if path.is_file():
        return [_open_parquet(path, _parse_split(path.name))] if path.suffix == ".parquet" else []
    configs: dict[str, list[Path]] = {}
    for file in sorted(file for depth in range(4) for file in path.glob("[!.]*/" * depth + "[!.]*.parquet")):
        parts = [part for part in file.parent.relative_to(path).parts if part != "data" and not find_split([part])]
        configs.setdefault("/".join(parts) or "default", []).append(file)
    if len(configs) > 1 or (configs and protocol):
        configs = {"": select_protocol(configs, protocol or "default", name)}
    files = next(iter(configs.values()), [])
    return [_open_parquet(file, _parse_split(file.relative_to(path).as_posix())) for file in files]


def read_shards(shards: list[Shard], root: Path, splits: Collection[str], errors: ErrorCollector) -> pd.DataFrame:
    """Return the clips that `splits` depends on. Their embedded audio is written to the `datasets` cache."""
    from datasets import config

    if (row_count := sum(shard.row_count for shard in shards)) > MAX_CLIPS or not row_count:
        raise DatasetError(f"The dataset has {row_count:,} clips. The limits are 1 and {MAX_CLIPS:,}.")
    shards = [shard for shard in shards if shard.row_count]
    if any(shard.split for shard in shards) and (names := [shard.name for shard in shards if not shard.split]):
        logger.warning("Skipped %s: not a train, dev or eval split.", ", ".join(names))
        shards = [shard for shard in shards if shard.split]
    columns = list(map(_find_columns, shards))
    rows = pd.concat(map(_read_cells, shards, columns), keys=range(len(shards)), names=["shard", "row"])
    split_names = PARSERS["split"][0](rows["split"])
    _check_values(rows["split"][split_names.isna()], "split", errors)
    errors.raise_if_any()
    by_task = split_names.groupby(rows["task"].fillna("") if "task" in rows else [""] * len(rows))
    is_selected = by_task.transform(lambda names: names.isin(select_source_splits(set(names), splits)))
    rows = rows.assign(split=split_names)[is_selected.astype(bool)]
    labels = rows["label"].map({name: parse_class_name(name) for name in rows["label"].unique()})
    if (is_number := rows["label"].str.fullmatch(r"[01](\.0)?")).any():
        logger.warning("The labels are numbers without class names: 0 is taken as real and 1 as fake.")
        labels = labels.mask(is_number, PARSERS["label"][0](rows["label"]))
    _check_values(rows["label"][labels.isna()], "label", errors)
    errors.raise_if_any()

    directory, paths = Path(config.HF_DATASETS_CACHE) / CACHE_DIRECTORY_NAME, []
    for index, shard_rows in rows.groupby(level="shard"):
        shard, selected = shards[index], set(shard_rows.index.get_level_values("row"))
        cells = (cell for batch in shard.read_columns([columns[index]["audio"]]) for cell in batch[0].to_pylist())
        with add_error_context(shard.name):
            paths += materialize_audio((cell for row, cell in enumerate(cells) if row in selected), directory)
    if len(paths) != len(rows):
        raise DatasetError("The audio column names a directory. List one audio file per row.")
    rows = rows.assign(label=labels.astype("int64"), path=paths).reset_index(drop=True)
    return _assign_ids(rows, directory).assign(path=lambda rows: resolve_paths(rows["path"], root))


def _parse_split(name: str) -> str | None:
    return find_split(re.split(r"[^A-Za-z]+", name))


def _open_parquet(path: Path, split: str | None) -> Shard:
    def read_columns(columns: list[str]) -> Iterable[pa.RecordBatch]:
        try:
            with parquet.ParquetFile(path, pre_buffer=False) as file:
                yield from file.iter_batches(_BATCH_SIZE, columns=columns)
        except (OSError, ValueError) as error:
            raise create_error(error) from error

    def create_error(error: Exception) -> DatasetError:
        return DatasetError(f"{path} is corrupt ({get_first_line(error)}). Download or write it again.")

    try:
        return Shard(str(path), split, parquet.read_schema(path), parquet.read_metadata(path).num_rows, read_columns)
    except (OSError, ValueError) as error:
        raise create_error(error) from error


def _find_columns(shard: Shard) -> dict[str, str]:
    """Return the shard's column for each key of `_ALIASES` that it has. An `Audio` feature may have any name."""
    from datasets import Audio, Features

    headers = {normalize_name(name): name for name in shard.schema.names}
    columns = {
        name: headers[header]
        for name, aliases in _ALIASES.items()
        if (header := next(filter(headers.__contains__, map(normalize_name, aliases)), None))
    }
    features = Features.from_arrow_schema(shard.schema)
    audio_columns = [name for name, feature in features.items() if isinstance(feature, Audio)]
    if len(audio_columns) == 1:
        columns["audio"] = audio_columns[0]
    if missing := " or ".join(name for name in ("audio", "label") if name not in columns):
        raise DatasetError(f"{shard.name} has no {missing} column: found {', '.join(features)}. Add or rename it.")
    return columns


def _read_cells(shard: Shard, columns: dict[str, str]) -> pd.DataFrame:
    """Return all `columns` but the audio as text, with the class names of a `ClassLabel` in place of its integers."""
    from datasets import ClassLabel, Features

    columns = {name: column for name, column in columns.items() if name != "audio"}
    features, cells = Features.from_arrow_schema(shard.schema), {}
    table = pa.concat_tables(map(pa.table, shard.read_columns(list(columns.values()))))
    for name, column in columns.items():
        feature = features[column]
        names = (
            {str(index): text for index, text in enumerate(feature.names)} if isinstance(feature, ClassLabel) else {}
        )
        values = ["" if value is None else str(value) for value in table[column].to_pylist()]
        cells[name] = [names.get(value, value) for value in values]
    return pd.DataFrame({"split": shard.split or "train", **cells})


def _check_values(invalid_cells: pd.Series, column: str, errors: ErrorCollector) -> None:
    cases = [f"{cell[:60]!r} in {count:,} rows" for cell, count in invalid_cells.value_counts().items()]
    errors.add(f"Invalid values of {column}", cases, PARSERS[column][2])


def _assign_ids(rows: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Use the id column if it is unique, or else the path or content digest. Drop copies within a split."""
    is_embedded = rows["path"].str.startswith(str(directory.expanduser().absolute()))
    ids = rows["path"].mask(is_embedded, rows["path"].map(lambda path: Path(path).name))
    if "utt_id" in rows and rows["utt_id"].fillna("").ne("").all() and rows["utt_id"].is_unique:
        ids = rows["utt_id"]
    # Sorted, so that the copy that is kept does not depend on the row order.
    rows = rows.assign(utt_id=ids).sort_values("utt_id")
    is_copy = rows.duplicated([name for name in ("task", "split", "path", "label") if name in rows])
    if is_copy.any():
        logger.warning("Skipped %d rows that repeat the audio of another row of their split.", is_copy.sum())
    return rows[~is_copy].sort_index()
