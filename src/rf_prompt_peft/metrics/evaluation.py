"""Evaluation of a score file or a run directory."""

import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from rf_prompt_peft.data.loading import read_dataset
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.metrics.continual import average_eer, average_forgetting, compute_eer_matrix, get_lower_triangle
from rf_prompt_peft.metrics.detection import equal_error_rate
from rf_prompt_peft.metrics.runs import SCORES_NAME
from rf_prompt_peft.metrics.summary import summarize_groups, summarize_trials
from rf_prompt_peft.metrics.trials import join_key, read_trials
from rf_prompt_peft.utils.error_collector import ErrorCollector

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_scores`.

    Args:
        trials: One row per evaluated clip, with at least `score` and `label`.
        metrics: The output of `rf-prompt evaluate --json`, with EERs in percent.
    """

    trials: pd.DataFrame
    metrics: dict[str, Any]


def evaluate_scores(
    scores: str | Path,
    key: str | Path | None = None,
    subset: str | None = None,
    higher_is_fake: bool = False,
    common_groups: str | None = None,
) -> Evaluation:
    """Compute the metrics of a score file, or of a run's final scores.

    Args:
        scores: A score file or a run directory.
        key: A label file, for a score file without labels.
        subset: The subset of `key` to evaluate, or `all`. Defaults to `eval` if `key` has subsets.
        higher_is_fake: Negate the scores first.
        common_groups: A dataset whose `rami` eval tasks regroup the scores for the common average (Table 2).

    Returns:
        The evaluated trials and their metrics.

    Raises:
        DatasetError: A file is missing or malformed, the scores do not match `key`, or a class is missing.
        InvalidArgumentError: The scores have no labels and `key` is unset, or `subset` is not in `key`.
    """
    path = Path(scores).expanduser()
    file = path / SCORES_NAME if path.is_dir() else path
    if path.is_dir() and not file.is_file():
        raise DatasetError(f"{path} has no {SCORES_NAME}. For an unfinished run, pass its task-N/{SCORES_NAME}.")
    trials, subset = read_trials(file, Path(key).expanduser() if key else None, subset)
    if trials["label"].nunique() < 2:
        raise DatasetError(f"The clips of {file} (subset {subset}) are all of one class. Error rates need both.")
    if trials["score"].between(0, 1).all():
        logger.warning("The scores look like probabilities. actDCF and Cllr are meaningful only for log-odds.")
    if higher_is_fake:
        trials = trials.assign(score=-trials["score"])
    metrics = {"subset": subset, **summarize_trials(trials)}
    metrics["looks_inverted"] = _warn_if_inverted(trials, metrics, higher_is_fake)
    if path.is_dir() and key is None and not higher_is_fake:
        metrics |= _compute_continual_metrics(path, list(metrics["by_task"]))
    if common_groups:
        metrics |= _compute_common_average(trials, file, common_groups)
    return Evaluation(trials, metrics)


def _warn_if_inverted(trials: pd.DataFrame, metrics: dict[str, Any], higher_is_fake: bool) -> bool:
    """Return whether the scores look inverted. Tied scores have a high EER with either sign, so both are checked."""
    if metrics["eer_interval"][0] <= 50 or (negated_eer := equal_error_rate(-trials["score"], trials["label"])) >= 0.5:
        return False
    logger.warning(
        f"The scores look inverted: the EER is {metrics['eer']:.2f}%, and {negated_eer:.2%} when negated. A higher "
        f"score and label 0 must mean real. Check the labels, or {'omit' if higher_is_fake else 'set'} "
        "`higher_is_fake`."
    )
    return True


def _compute_continual_metrics(run_directory: Path, task_names: list[str]) -> dict[str, Any]:
    """Return the EER matrix and its summaries, or nothing unless the run has scores after each task."""
    files = [run_directory / f"task-{number}" / SCORES_NAME for number in range(1, len(task_names) + 1)]
    if not files or not all(file.is_file() for file in files):
        return {}
    by_task_rows = (summarize_groups(read_trials(file)[0], "task") for file in files)
    matrix = get_lower_triangle(compute_eer_matrix(by_task_rows, task_names))
    return {"eer_matrix": matrix, "average_eer": average_eer(matrix), "average_forgetting": average_forgetting(matrix)}


def _compute_common_average(trials: pd.DataFrame, file: Path, dataset: str) -> dict[str, Any]:
    with ErrorCollector() as errors:
        clips = read_dataset(dataset, None, None, errors)
    clips = clips[clips["split"] == "eval"].assign(is_selected=True)
    groups = summarize_groups(join_key(trials, file, clips, f"the eval splits of {dataset}"), "task")
    groups = {task: groups[task] for task in clips["task"].unique()}
    if invalid_tasks := [task for task, group in groups.items() if group["eer"] is None]:
        raise DatasetError(f"In {dataset}, the eval split of {', '.join(invalid_tasks)} lacks a class. It needs both.")
    return {"common_groups": groups, "common_average_eer": fmean(group["eer"] for group in groups.values())}
