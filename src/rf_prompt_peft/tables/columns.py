"""Column names, their accepted aliases, and the parsers of their cells."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from rf_prompt_peft.labels import FAKE, REAL

SPLITS = ("train", "dev", "eval")

# The accepted headers of each column, in order of precedence.
COLUMN_ALIASES = {
    "utt_id": ("utt_id", "id", "utterance_id", "utterance", "utt", "filename", "flac_file", "name", "file"),
    "path": ("audio_path", "path", "file_path"),
    "file": ("file_name", "audio_path", "path", "file_path", "file", "audio"),
    "label": ("label", "cm-label", "key"),
    "score": ("score", "cm-score", "score_real"),
    "dataset": ("dataset",),
    "generator": ("generator", "attack", "attack_label", "attack_id"),
    "mechanism": ("mechanism",),
    "speaker": ("speaker", "speaker_id"),
    "split": ("split",),
    "subset": ("subset", "split"),
    "task": ("task", "native_task"),
    "type": ("type",),
}

# The columns of the official headerless files, by field count. "-" marks an ignored field.
Layouts = Mapping[int, str]
KEY_LAYOUTS: Layouts = {
    2: "utt_id label",
    3: "utt_id label -",  # CodecFake
    5: "speaker utt_id - generator label",  # ASVspoof 2019
    6: "speaker utt_id - - generator label",  # ASVspoof 5 during the challenge
    8: "speaker utt_id - - generator label - subset",  # ASVspoof 2021 LA
    10: "speaker utt_id - - - - - generator label -",  # ASVspoof 5
    13: "speaker utt_id - - generator label - subset - - - - -",  # ASVspoof 2021 DF
}
SCORE_LAYOUTS: Layouts = {
    2: "utt_id score",  # ASVspoof 2021
    3: "utt_id score label",  # CodecFake
    4: "utt_id generator label score",  # ASVspoof 2019
}

_NUMBER = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?"
CLASS_ALIASES = dict.fromkeys(("real", "bonafide", "genuine", "authentic", "human"), REAL)
CLASS_ALIASES |= dict.fromkeys(("fake", "spoof", "spoofed", "deepfake", "synthetic", "generated", "ai"), FAKE)
_LABEL_ALIASES = CLASS_ALIASES | {"0": REAL, "0.0": REAL, "1": FAKE, "1.0": FAKE}
SPLIT_ALIASES = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("dev", "development", "val", "valid", "validation"), "dev")
    | dict.fromkeys(("eval", "evaluation", "test"), "eval")
)


def normalize_name(name: str) -> str:
    """Return `name` case-folded and without whitespace, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def map_names(cells: pd.Series, values: Mapping[str, object]) -> pd.Series:
    """Return the entry of `values` for each cell's normalized name, or NaN if there is none."""
    return cells.map({cell: values.get(normalize_name(cell), np.nan) for cell in cells.unique()})


def is_valid_value(column: str, cell: str) -> bool:
    """Return whether `column` is `label` or `score`, and `cell` is a value of it."""
    if column == "label":
        return normalize_name(cell) in _LABEL_ALIASES
    return column == "score" and bool(re.fullmatch(_NUMBER, cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")))


def _parse_numbers(cells: pd.Series) -> pd.Series:
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    # In a column with decimal points a comma may be a thousands separator, so it is not accepted there.
    if not cells.str.contains(".", regex=False).any():
        cells = cells.str.replace(",", ".")
    numbers = cells.where(cells.str.fullmatch(_NUMBER)).astype("float64")
    return numbers.where(np.isfinite(numbers))


# For each validated column: its parser (NaN for an invalid cell), the parsed dtype, and the error's remedy.
PARSERS: dict[str, tuple[Callable[[pd.Series], pd.Series], str, str]] = {
    "utt_id": (lambda cells: cells.where(cells != ""), "str", "Give every row an id."),
    "path": (lambda cells: cells.where(cells != "").str.replace("\\", "/"), "str", "Give every row an audio path."),
    "label": (
        lambda cells: map_names(cells, _LABEL_ALIASES),
        "int64",
        "Use real, bonafide, genuine or 0 for real speech, and fake, spoof or 1 for a fake.",
    ),
    "split": (lambda cells: map_names(cells, SPLIT_ALIASES), "str", "Use train, dev or eval."),
    "score": (_parse_numbers, "float64", "Give every row a finite number, with one decimal separator throughout."),
}
PARSERS["file"] = PARSERS["path"]
