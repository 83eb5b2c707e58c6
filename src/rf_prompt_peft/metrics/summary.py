"""All metrics of a table of trials: pooled, and by task, source dataset and generator."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from rf_prompt_peft.data.validation import qualify_with_dataset
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.metrics.bootstrap import eer_interval
from rf_prompt_peft.metrics.detection import act_dcf, cllr, equal_error_rate, find_equal_error_point, min_dcf

logger = logging.getLogger(__name__)

GROUP_COLUMNS = ("task", "dataset", "generator")
# Each generator is ranked against all real clips, so the cost is proportional to the generator count.
MAX_GENERATORS = 1000


def summarize_trials(trials: pd.DataFrame) -> dict[str, Any]:
    """Return JSON-serializable metrics, EERs in percent. `trials` has `score`, `label` and any `GROUP_COLUMNS`."""
    trials = trials.assign(**{name: "" for name in GROUP_COLUMNS if name not in trials})
    scores, labels = trials["score"].to_numpy(), trials["label"].to_numpy()
    eer, threshold = find_equal_error_point(scores, labels)
    return {
        **_count_classes(labels),
        "eer": 100 * eer,
        "eer_interval": [100 * bound for bound in eer_interval(scores, labels)],
        "eer_threshold": threshold,
        "min_dcf": min_dcf(scores, labels),
        "act_dcf": act_dcf(scores, labels),
        "cllr": cllr(scores, labels),
        "by_task": summarize_groups(trials, "task"),
        "by_dataset": dict(sorted(summarize_groups(trials, "dataset").items())),
        "by_generator": {name: _summarize_group(*arrays) for name, *arrays in iterate_generator_trials(trials)},
    }


def summarize_groups(trials: pd.DataFrame, column: str) -> dict[str, dict[str, Any]]:
    """Return the class counts and the EER within each non-empty value of `column`."""
    groups = trials[trials[column] != ""].groupby(column, sort=False)
    return {str(name): _summarize_group(rows["score"].to_numpy(), rows["label"].to_numpy()) for name, rows in groups}


def iterate_generator_trials(trials: pd.DataFrame) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name, scores and labels of each generator's fakes against all real clips, in name order.

    `trials` has `score`, `label`, `dataset` and `generator`. Nothing is yielded above `MAX_GENERATORS` generators.
    """
    real_scores = np.sort(trials["score"][trials["label"] == REAL])
    fakes = trials[(trials["label"] == FAKE) & ~trials["generator"].isin(["", "-"])]
    groups = fakes["score"].groupby(qualify_with_dataset(fakes, "generator"))
    if groups.ngroups > MAX_GENERATORS:
        logger.warning("No EER by generator: there are %d, and the limit is %d.", groups.ngroups, MAX_GENERATORS)
        return
    for name, fake_scores in groups:
        labels = np.repeat([REAL, FAKE], [len(real_scores), len(fake_scores)])
        yield str(name), np.concatenate([real_scores, fake_scores]), labels


def _summarize_group(scores: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    counts = _count_classes(labels)
    return {**counts, "eer": 100 * equal_error_rate(scores, labels) if all(counts.values()) else None}


def _count_classes(labels: np.ndarray) -> dict[str, int]:
    return {"real": int(np.sum(labels == REAL)), "fake": int(np.sum(labels == FAKE))}
