"""Detection of the layout of a dataset that has no manifests."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from rf_prompt_peft.data.layouts.arrow import find_parquet_shards, read_shards
from rf_prompt_peft.data.layouts.asvspoof import find_asvspoof_labels, read_asvspoof
from rf_prompt_peft.data.layouts.audiofolder import find_metadata_files, read_class_directories, read_metadata_files
from rf_prompt_peft.data.names import reject_protocol
from rf_prompt_peft.utils.error_collector import ErrorCollector


def read_layout(
    path: Path,
    name: str,
    protocol: str | None,
    data_root: Path | None,
    splits: Collection[str],
    errors: ErrorCollector,
) -> pd.DataFrame | None:
    """Return the clips at `path`, or `None` if it has no known layout. `name` is the dataset's name in messages."""
    directory = path if path.is_dir() else path.parent
    metadata_files = find_metadata_files(path)
    if not metadata_files and (shards := find_parquet_shards(path, protocol, name)):
        return read_shards(shards, data_root or directory, splits, errors)
    if not metadata_files and not path.is_dir():
        return None
    reject_protocol(protocol, name)
    if metadata_files:
        return read_metadata_files(metadata_files, directory, data_root, splits, errors)
    if label_files := find_asvspoof_labels(path):
        return read_asvspoof(path, label_files, splits, errors)
    return read_class_directories(path, errors)
