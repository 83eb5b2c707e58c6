"""A prepared dataset: a card and one Parquet file per protocol and split, which `datasets.load_dataset` reads."""

import hashlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pandas as pd
from pyarrow import parquet
from tabulate import tabulate

from rf_prompt_peft.data.card import CARD_NAME, DataFiles, list_data_files, render_card
from rf_prompt_peft.data.names import PROTOCOLS
from rf_prompt_peft.data.paths import relativize_paths, resolve_paths
from rf_prompt_peft.errors import DatasetError, OutputError
from rf_prompt_peft.labels import CLASS_NAMES, FAKE, REAL
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.tables.reader import MAX_CELLS
from rf_prompt_peft.utils.atomic_io import replace_file
from rf_prompt_peft.utils.text import escape_control_characters, get_first_line

# The row count of the largest readable pool, which has at least five columns.
MAX_CLIPS = MAX_CELLS // 5
_COLUMNS = ["utt_id", "path", "label", "dataset", "generator", "mechanism", "task"]
_HUB_SPLITS = {"train": "train", "dev": "validation", "eval": "test"}
# Stores the local data root, relative to the dataset. It is never uploaded.
_DATA_ROOT_NAME = "data_root.txt"
_DIGEST_LENGTH = 16
_DIGEST_PATTERN = "[0-9a-f]" * _DIGEST_LENGTH
DATA_FILE_PATTERNS = [
    f"{name}/{split}-{_DIGEST_PATTERN}.parquet" for name in PROTOCOLS for split in _HUB_SPLITS.values()
]

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class PreparedDataset:
    """Validated protocols that are ready to be saved.

    Args:
        protocols: One table per protocol, with one row per clip and absolute paths below `data_root`.
        skip_reasons: The reason for each protocol that could not be built.
        data_root: The directory that saved paths are relative to.
        provenance: The card's sentence about the source of the clips.
    """

    protocols: dict[str, pd.DataFrame]
    skip_reasons: dict[str, str]
    data_root: Path
    provenance: str

    def format_counts(self) -> str:
        """Return a text table of the clip counts, followed by the reason for each skipped protocol."""
        table = []
        for protocol, rows in self.protocols.items():
            for task, counts in rows.groupby(["task", "split", "label"]).size().unstack(["split", "label"]).iterrows():
                pairs = [(counts[split, REAL], counts[split, FAKE]) for split in SPLITS]
                cells = [f"{real + fake:,} ({real:,} + {fake:,})" for real, fake in pairs]
                table.append([protocol, escape_control_characters(task), *cells])
        text = tabulate(table, ["protocol", "task", *SPLITS], "plain", stralign="right", disable_numparse=True)
        notes = [escape_control_characters(f"No {name}. {reason}") for name, reason in self.skip_reasons.items()]
        return "\n".join(["Clips (real + fake)", text, *notes])

    def save(self, output_dir: str | Path) -> None:
        """Write the dataset to `output_dir`, replacing a previously prepared one."""
        directory = Path(output_dir)
        check_output_dir(directory)
        data_files: DataFiles = {name: {} for name in self.protocols}
        for name, rows in self.protocols.items():
            rows = rows.assign(path=relativize_paths(rows["path"], self.data_root))
            for split, hub_split in _HUB_SPLITS.items():
                content = _encode_parquet(rows.loc[rows["split"] == split, _COLUMNS])
                # `datasets` keys its cache by the card, not by the rows, so changed rows need a new file name.
                digest = hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]
                data_files[name][hub_split] = f"{name}/{hub_split}-{digest}.parquet"
                replace_file(directory / data_files[name][hub_split], content)
        replace_file(directory / CARD_NAME, render_card(data_files, self.provenance, self.format_counts()).encode())
        relative_root = os.path.relpath(self.data_root, directory.resolve())
        replace_file(directory / _DATA_ROOT_NAME, os.fsencode(relative_root) + b"\n")

        current_files = {directory / path for paths in data_files.values() for path in paths.values()}
        for stale_file in {file for pattern in DATA_FILE_PATTERNS for file in directory.glob(pattern)} - current_files:
            stale_file.unlink()
            if not any(stale_file.parent.iterdir()):
                stale_file.parent.rmdir()


def check_output_dir(directory: Path) -> None:
    """Raise `OutputError` if saving to `directory` would overwrite a file of the user's."""
    if directory.exists() and not directory.is_dir():
        raise OutputError(f"{directory} is a file. Set `output_dir` to a directory.")
    for name in (CARD_NAME, _DATA_ROOT_NAME):
        if (directory / name).exists() and list_data_files(directory) is None:
            raise OutputError(f"{directory / name} is not from `rf-prompt prepare`. Choose another `output_dir`.")


def read_prepared_dataset(
    directory: Path, files: dict[str, str], data_root: Path | None, name: str, splits: Collection[str] = SPLITS
) -> pd.DataFrame:
    """Return one row per clip of `splits` in a protocol's `files`, with its task, split and absolute path."""
    hub_splits = {split: _HUB_SPLITS[split] for split in SPLITS if split in splits}
    if missing_splits := ", ".join(split for split in hub_splits.values() if split not in files):
        raise DatasetError(f"The card of {name} lists no file for {missing_splits}. Run `rf-prompt prepare` again.")
    paths = {split: directory / files[hub_split] for split, hub_split in hub_splits.items()}
    # A small compressed file can expand to more rows than fit in memory.
    row_count = sum(_read_parquet(parquet.read_metadata, path).num_rows for path in paths.values())
    if row_count > MAX_CLIPS:
        raise DatasetError(f"{name} has {row_count:,} clips, and the limit is {MAX_CLIPS:,}. Prepare a smaller pool.")
    tables = [_read_parquet(pd.read_parquet, paths[split], columns=_COLUMNS).assign(split=split) for split in paths]
    if data_root is None and (root_file := directory / _DATA_ROOT_NAME).is_file():
        data_root = directory / os.fsdecode(root_file.read_bytes()).strip()
    rows = pd.concat(tables).sort_values("task", kind="stable", ignore_index=True)
    return rows.assign(path=resolve_paths(rows["path"], data_root or Path.cwd()))


def _read_parquet(reader: Callable[..., _Result], path: Path, **options: object) -> _Result:
    try:
        return reader(path, **options)
    except (OSError, ValueError, KeyError) as error:
        raise DatasetError(f"{path} is corrupt ({get_first_line(error)}). Run `rf-prompt prepare` again.") from error


def _encode_parquet(rows: pd.DataFrame) -> bytes:
    # Deferred, because the import takes seconds and training only reads.
    from datasets import ClassLabel, Features, Value

    features = Features({name: Value("string") for name in rows} | {"label": ClassLabel(names=list(CLASS_NAMES))})
    return rows.to_parquet(index=False, schema=features.arrow_schema)
