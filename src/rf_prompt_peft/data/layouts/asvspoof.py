"""One ASVspoof 2019 LA, 2021 or 5 tree, of which any splits and any audio files may be absent."""

import logging
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.data.paths import describe_archives
from rf_prompt_peft.data.preparing.corpora import ASVSPOOF_CORPORA, iterate_table_files
from rf_prompt_peft.data.splits import select_source_splits
from rf_prompt_peft.errors import DatasetError, InvalidAudioError
from rf_prompt_peft.tables.columns import KEY_LAYOUTS
from rf_prompt_peft.tables.reader import read_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

logger = logging.getLogger(__name__)

_AUDIO_DIRECTORY_NAME = re.compile(r"ASVspoof20\d\d_\w+_(train|dev|eval)\w*|flac(_[TDE]\w*)?")
_LABEL_FILES = {
    name: (corpus.dataset, subset.split)
    for corpus in ASVSPOOF_CORPORA
    for subset in corpus.subsets
    for name in subset.label_files
}


class LabelFile(NamedTuple):
    path: Path
    dataset: str
    split: str


def find_asvspoof_labels(directory: Path) -> list[LabelFile]:
    """Return the label files below `directory`, or beside it if it is one of the corpus's audio directories."""
    files = []
    for file in sorted(iterate_table_files(directory)):
        if file.name in _LABEL_FILES:
            files.append(LabelFile(file, *_LABEL_FILES[file.name]))
        elif file.name == "trial_metadata.txt" and file.parent.name != "ASV" and "PA" not in file.parts[-3:]:
            files.append(LabelFile(file, "asvspoof2021", "eval"))
    if not files and _AUDIO_DIRECTORY_NAME.fullmatch(directory.name):
        return find_asvspoof_labels(directory.parent)
    return files


def read_asvspoof(
    directory: Path, files: list[LabelFile], splits: Collection[str], errors: ErrorCollector
) -> pd.DataFrame:
    """Return the clips of `files` whose audio is anywhere below `directory`, and log how many those are."""
    audio_paths: dict[str, str] = {}
    with suppress(InvalidAudioError):
        audio_paths = {Path(path).stem: path for path in find_audio_files(directory)}
    tables: list[pd.DataFrame] = []
    available: set[str] = set()
    # The requested splits come first. The others are read only if those are incomplete.
    for file in sorted(files, key=lambda file: file.split not in splits):
        if file.split not in select_source_splits(available | {file.split}, splits):
            break
        rows = read_table(file.path, errors, ("utt_id", "label"), ("speaker", "generator", "subset"), KEY_LAYOUTS)
        if "subset" in rows:
            rows = rows[rows.pop("subset") == "eval"]
        found = rows.assign(path=[audio_paths.get(name) for name in rows["utt_id"].tolist()]).dropna(subset="path")
        level = logging.INFO if len(found) == len(rows) else logging.WARNING
        logger.log(
            level, f"Found the audio of {len(found):,} of the {len(rows):,} {file.split} clips in %s.", file.path
        )
        if len(found):
            tables.append(found.assign(dataset=file.dataset, split=file.split))
            available.add(file.split)
    if not tables:
        raise DatasetError(
            f"{directory} holds none of the audio that {files[0].path} lists. Extract it there."
            + describe_archives(directory)
        )
    rows = pd.concat(tables, ignore_index=True).drop_duplicates(["dataset", "split", "utt_id", "label"])
    if len(corpora := rows["dataset"].unique()) > 1:
        raise DatasetError(
            f"{directory} holds several corpora: {', '.join(corpora)}. Set `dataset` to one of them, or run "
            "`rf-prompt prepare`."
        )
    return rows
