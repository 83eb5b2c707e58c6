"""Export of scores in the formats of the official ASVspoof tools."""

from pathlib import Path
from urllib.parse import quote

import pandas as pd

from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.metrics.trials import get_ids
from rf_prompt_peft.utils.atomic_io import replace_file

# Each file's columns, separator, and whether it has a header.
_FORMATS = {
    "asvspoof2019_scores.txt": (["filename", "attack", "cm-label", "cm-score"], " ", False),
    "asvspoof2021_scores.txt": (["filename", "cm-score"], " ", False),
    "asvspoof5_scores.tsv": (["filename", "cm-score"], "\t", True),
    "asvspoof5_key.tsv": (["filename", "cm-label"], "\t", True),
}


def export_scores(trials: pd.DataFrame, output_dir: str | Path) -> list[Path]:
    """Write `trials` in the ASVspoof 2019, 2021 and 5 formats.

    Args:
        trials: The `trials` of an `evaluate_scores` result.
        output_dir: The directory to write to.

    Returns:
        The paths of the written files.

    Raises:
        DatasetError: `trials` has neither a `utt_id` nor a `path` column.
        OutputError: A file exists with different content, in which case nothing is written, or the disk is full.
    """
    if not (ids := get_ids(trials, "The score file")).is_unique:
        ids = get_ids(trials, "The score file", by_dataset=True)
    generators = trials.get("generator", pd.Series("", index=trials.index))
    # These formats have no quoting, so whitespace and other special characters are percent-encoded.
    table = pd.DataFrame(
        {
            "filename": ids.map(quote),
            "attack": generators.map(quote).mask((generators == "") | (trials["label"] == REAL), "-"),
            "cm-label": trials["label"].map({REAL: "bonafide", FAKE: "spoof"}),
            "cm-score": trials["score"],
        }
    )
    contents = {
        Path(output_dir, name): table[columns]
        .to_csv(sep=sep, header=header, index=False, lineterminator="\n")
        .encode()
        for name, (columns, sep, header) in _FORMATS.items()
    }
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise OutputError(f"{path} exists with different content. Move it, or export to another directory.")
    for path, content in contents.items():
        replace_file(path, content)
    return list(contents)
