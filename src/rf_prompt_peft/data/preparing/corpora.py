"""The four raw corpora: locating their label files and audio directories, and reading their labels."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.labels import REAL
from rf_prompt_peft.tables.columns import KEY_LAYOUTS, map_names
from rf_prompt_peft.tables.reader import read_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

_MAX_SEARCH_DEPTH = 6
# The search skips audio directories, which hold millions of files, and AT-ADD's Track 1.
_EXCLUDED_NAMES = re.compile(r"\..*|__MACOSX|flac.*|train|dev|val|eval|test|[AC]\d|T1|AT.?ADD.*1", re.IGNORECASE)


@dataclass(frozen=True)
class Subset:
    """One label file and its audio directory, each given as alternative relative paths."""

    split: str
    label_files: tuple[str, ...]
    audio_directories: tuple[str, ...]


@dataclass(frozen=True)
class Corpus:
    dataset: str
    title: str
    download_hint: str
    subsets: tuple[Subset, ...]
    # Returns the columns `utt_id`, `label`, `generator` and `file` (the audio file's name).
    read_labels: Callable[[Path, ErrorCollector], pd.DataFrame]


def _read_asvspoof(path: Path, errors: ErrorCollector) -> pd.DataFrame:
    layouts = {field_count: KEY_LAYOUTS[field_count] for field_count in (5, 6, 10)}
    rows = read_table(path, errors, ("utt_id", "generator", "label"), layouts=layouts)
    return rows.assign(file=rows["utt_id"] + ".flac")


def _read_codecfake(path: Path, errors: ErrorCollector) -> pd.DataFrame:
    rows = _split_file_names(read_table(path, errors, ("utt_id", "label"), layouts={3: KEY_LAYOUTS[3]}))
    return rows.assign(generator=rows["file"].str.replace(r"^(?:(F[0-9]+)_)?.*", r"\1", regex=True))


def _read_atadd(path: Path, errors: ErrorCollector) -> pd.DataFrame:
    rows = read_table(path, errors, ("utt_id", "label", "type", "generator"))
    is_speech = map_names(rows["type"], {"speech": 1, "sound": 0, "singing": 0, "music": 0})
    unknown_types = [repr(name) for name in rows["type"][is_speech.isna()].unique()]
    errors.add(f"{path}: unknown values of type", unknown_types, "Expected speech, sound, singing or music.")
    return _split_file_names(rows[is_speech == 1].drop(columns="type"))


def _split_file_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Move the file names in `utt_id` to `file`, and keep their stems as ids."""
    return rows.assign(file=rows["utt_id"], utt_id=rows["utt_id"].str.replace(r"\.\w+$", "", regex=True))


ASVSPOOF_CORPORA = (
    Corpus(
        "asv19_la",
        "ASVspoof 2019 LA",
        "LA.zip at https://zenodo.org/records/6906306",
        tuple(
            Subset(split, (f"ASVspoof2019.LA.cm.{split}.{suffix}.txt",), (f"ASVspoof2019_LA_{split}/flac",))
            for split, suffix in (("train", "trn"), ("dev", "trl"), ("eval", "trl"))
        ),
        _read_asvspoof,
    ),
    Corpus(
        "asvspoof5_track1",
        "ASVspoof 5",
        "ASVspoof5_protocols.tar.gz and the flac_T, flac_D and flac_E archives at https://zenodo.org/records/14498691",
        (
            Subset("train", ("ASVspoof5.train.tsv", "ASVspoof5.train.metadata.txt"), ("flac_T",)),
            Subset("dev", ("ASVspoof5.dev.track_1.tsv", "ASVspoof5.dev.metadata.txt"), ("flac_D",)),
            Subset("eval", ("ASVspoof5.eval.track_1.tsv",), ("flac_E_eval", "flac_E")),
        ),
        _read_asvspoof,
    ),
)
CORPORA = (
    *ASVSPOOF_CORPORA,
    Corpus(
        "codecfake",
        "CodecFake",
        "the archives linked from https://github.com/xieyuankun/Codecfake",
        (
            Subset("train", ("label/train.txt",), ("train",)),
            Subset("dev", ("label/dev.txt",), ("dev", "val")),
            *(Subset("eval", (f"label/C{index}.txt",), (f"test/C{index}", f"C{index}")) for index in range(1, 8)),
        ),
        _read_codecfake,
    ),
    Corpus(
        "atadd_track2_speech",
        "AT-ADD Track 2",
        "https://huggingface.co/datasets/xieyuankun/AT-ADD-Track2 (gated; the eval labels came after the challenge)",
        tuple(Subset(split, (f"label/{split}.csv",), (split,)) for split in ("train", "dev", "eval")),
        _read_atadd,
    ),
)


def find_label_files(root: Path) -> dict[Subset, Path]:
    """Return the label file of each subset that has one below `root`."""
    files_by_name = defaultdict(list)
    for file in sorted(iterate_table_files(root), key=lambda file: (len(file.parts), file)):
        files_by_name[file.name].append(file)
        if file.parent.name.lower() in ("label", "labels"):
            files_by_name[f"label/{file.name}"].append(file)
    label_files = {}
    for subset in (subset for corpus in CORPORA for subset in corpus.subsets):
        if copies := next(filter(None, map(files_by_name.get, subset.label_files)), None):
            if conflicts := [copy for copy in copies[1:] if not filecmp.cmp(copies[0], copy, shallow=False)]:
                raise DatasetError(
                    f"{copies[0]} and {conflicts[0]} differ, and either could be the label file. "
                    "Set `data_root` to a directory that contains, or links to, only one copy of each corpus."
                )
            label_files[subset] = next((copy for copy in copies if _find_audio_directory(subset, copy)), copies[0])
    return label_files


def read_corpus(corpus: Corpus, label_files: dict[Subset, Path], errors: ErrorCollector) -> pd.DataFrame:
    """Return the clips that the label files list. The audio directories also contain unlisted files."""
    tables = []
    for subset in corpus.subsets:
        file = label_files[subset]
        # If the audio is not extracted, validation reports the publisher's recommended location.
        corpus_root = file.parent.parent if re.search("label|protocols", file.parent.name.lower()) else file.parent
        directory = _find_audio_directory(subset, file) or corpus_root / subset.audio_directories[0]
        rows = corpus.read_labels(file, errors)
        tables.append(rows.assign(path=f"{directory}{os.sep}" + rows.pop("file"), split=subset.split))
    # CodecFake's seven test conditions list the same real clips.
    rows = pd.concat(tables, ignore_index=True).drop_duplicates(["split", "utt_id", "label", "generator"])
    generators = rows["generator"].mask(rows["label"] == REAL, "")
    return rows.assign(dataset=corpus.dataset, generator=generators, mechanism="")


def _find_audio_directory(subset: Subset, label_file: Path) -> Path | None:
    candidates = (parent / name for parent in label_file.parents[:2] for name in subset.audio_directories)
    return next(filter(Path.is_dir, candidates), None)


def iterate_table_files(directory: Path, depth: int = _MAX_SEARCH_DEPTH) -> Iterator[Path]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.endswith((".txt", ".tsv", ".csv")):
                yield Path(entry)
            elif depth and entry.is_dir() and not _EXCLUDED_NAMES.fullmatch(entry.name) and os.access(entry, os.R_OK):
                yield from iterate_table_files(Path(entry), depth - 1)
