"""Trials: the rows of a score file with their labels, which come from the file itself or from a key."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from rf_prompt_peft.data.validation import qualify_with_dataset
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError
from rf_prompt_peft.metrics.suffixes import AMBIGUOUS, NO_MATCH, match_paths
from rf_prompt_peft.metrics.summary import GROUP_COLUMNS
from rf_prompt_peft.tables.columns import KEY_LAYOUTS, SCORE_LAYOUTS, SPLIT_ALIASES
from rf_prompt_peft.tables.reader import read_table
from rf_prompt_peft.utils.error_collector import ErrorCollector

_ID_COLUMNS = ("utt_id", "path")


def read_trials(scores: Path, key: Path | None = None, subset: str | None = None) -> tuple[pd.DataFrame, str]:
    """Return the labeled scores and the name of their subset: by default `eval` if `key` has subsets, else `all`."""
    with ErrorCollector() as errors:
        trials = read_table(scores, errors, ("score",), (*_ID_COLUMNS, "label", *GROUP_COLUMNS), SCORE_LAYOUTS)
        if key:
            labels = read_table(key, errors, ("label",), (*_ID_COLUMNS, "subset", *GROUP_COLUMNS), KEY_LAYOUTS)
    if trials.empty:
        raise DatasetError(f"{scores} contains no scores.")
    if key is None:
        if "label" not in trials:
            raise InvalidArgumentError(f"{scores} has no labels. Set `key` to the corpus's label file.")
        if subset not in (None, "all"):
            raise InvalidArgumentError(f"`subset` is {subset!r}, which requires a `key` that lists its clips.")
        if any(name in trials for name in _ID_COLUMNS):
            with ErrorCollector() as errors:
                _check_unique_ids(get_ids(trials, scores, "dataset" in trials), scores, errors)
        return trials, "all"

    subset = subset or ("eval" if "subset" in labels else "all")
    subsets = labels.get("subset", pd.Series("all", index=labels.index)).str.casefold().replace(SPLIT_ALIASES)
    is_selected = (subsets == SPLIT_ALIASES.get(subset.casefold(), subset.casefold())) | (subset == "all")
    if not is_selected.any():
        choices = ", ".join(sorted({*subsets.unique(), "all"}))
        raise InvalidArgumentError(f"{key} lists no clip in subset {subset!r}. Set `subset` to one of: {choices}.")
    trials = join_key(trials, scores, labels.assign(is_selected=is_selected), key)
    return trials[trials.pop("is_selected")], subset


def join_key(trials: pd.DataFrame, scores: Path, labels: pd.DataFrame, key: Path | str) -> pd.DataFrame:
    """Copy each trial's label and groups from its row in `labels`. Every `is_selected` row must have a score."""
    trial_ids, key_ids, indices = _match_ids(trials, scores, labels, key)
    with ErrorCollector() as errors:
        is_repeated = _check_unique_ids(trial_ids, scores, errors)
        is_duplicate = _check_unique_ids(key_ids, key, errors)
        unknown_ids = trial_ids[indices == NO_MATCH].tolist()
        errors.add(f"Ids in {scores} that {key} lacks", unknown_ids, "Check that the key is for these scores.")
        remedy = "Include enough of each path, in both files, to identify the clip."
        errors.add(
            f"Ids in {scores} that match several rows of {key}", trial_ids[indices == AMBIGUOUS].tolist(), remedy
        )
        matches = pd.Series(indices, index=trial_ids.index)[(indices >= 0) & ~is_repeated]
        colliding_ids = trial_ids[matches.index[matches.duplicated(keep=False)]].tolist()
        errors.add(f"Ids in {scores} that match the same row of {key}", colliding_ids, remedy)
        is_scored = np.isin(np.arange(len(labels)), indices)
        unscored_ids = key_ids[labels["is_selected"] & ~is_scored & ~is_duplicate].tolist()
        errors.add(f"Ids in {key} that have no score", unscored_ids, "Score every clip of the subset.")
        errors.raise_if_any()

        key_rows = labels.iloc[indices].set_axis(trials.index)
        if "label" in trials:
            conflicts = trial_ids[trials["label"] != key_rows["label"]].tolist()
            errors.add(f"Ids that {scores} and {key} label differently", conflicts, "Label 0 is real and 1 is fake.")
    columns = ["label", "is_selected", *GROUP_COLUMNS, *([] if "utt_id" in trials else ["utt_id"])]
    return trials.assign(**{name: key_rows[name] for name in columns if name in key_rows})


def get_ids(table: pd.DataFrame, source: Path | str, by_dataset: bool = False) -> pd.Series:
    """Return the `utt_id` column, or else `path`. With `by_dataset`, each id is prefixed with its dataset."""
    if not (column := next((name for name in _ID_COLUMNS if name in table), None)):
        raise DatasetError(f"{source} needs a column utt_id or path that identifies each clip.")
    return qualify_with_dataset(table, column) if by_dataset else table[column]


def _match_ids(
    trials: pd.DataFrame, scores: Path, labels: pd.DataFrame, key: Path | str
) -> tuple[pd.Series, pd.Series, np.ndarray]:
    """Return both tables' ids and each trial's index in `labels`. Ids that differ are matched as paths."""
    by_dataset = all("dataset" in table and "utt_id" in table for table in (trials, labels))
    if "utt_id" not in trials and "path" in labels:
        labels = labels.drop(columns="utt_id", errors="ignore")
    ids = get_ids(trials, scores, by_dataset), get_ids(labels, key, by_dataset)
    indices = _find_indices(*ids)
    if not by_dataset and (is_unmatched := indices == NO_MATCH).any():
        indices[is_unmatched] = match_paths(ids[0][is_unmatched].tolist(), ids[1].tolist())
    return *ids, indices


def _find_indices(ids: pd.Series, key_ids: pd.Series) -> np.ndarray:
    """Return each id's index in `key_ids`, or `NO_MATCH`. The pandas equivalent takes superlinear time."""
    return np.array(compute.index_in(pa.array(ids), pa.array(key_ids)).fill_null(NO_MATCH))


def _check_unique_ids(ids: pd.Series, source: Path | str, errors: ErrorCollector) -> pd.Series:
    """Add duplicate ids to `errors`, and return the mask of rows that repeat an earlier one."""
    is_duplicate = ids.duplicated()
    duplicates = [f"{name} (line {line})" for line, name in ids[is_duplicate].items()]
    errors.add(f"Ids that {source} repeats", duplicates, "List each clip once.")
    return is_duplicate
