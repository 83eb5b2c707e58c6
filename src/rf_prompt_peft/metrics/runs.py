"""The score file and the metrics that a run records for the eval clips of all tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from rf_prompt_peft.data import Task
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.metrics.summary import summarize_trials
from rf_prompt_peft.tables.writer import write_table

SCORES_NAME = "scores.csv"


def write_scores(path: str | Path, tasks: Sequence[Task], scores: ArrayLike) -> None:
    """Write a score file with labels, verdicts and fake probabilities.

    Args:
        path: The CSV file, which is replaced atomically.
        tasks: The tasks whose eval clips were scored.
        scores: The log-odds of real for each eval clip, in task order.

    Raises:
        InvalidArgumentError: `scores` does not have one value per eval clip.
        OutputError: The disk is full.
    """
    trials = _create_trials(tasks, scores)
    score = trials.pop("score")
    verdict = np.where(score > 0, "real", "fake")
    write_table(path, trials.assign(verdict=verdict, fake_probability=np.exp(-np.logaddexp(0, score)), score=score))


def compute_eval_metrics(tasks: Sequence[Task], scores: ArrayLike) -> dict[str, Any]:
    """Compute the pooled and grouped metrics of the tasks' eval clips.

    Args:
        tasks: The tasks whose eval clips were scored.
        scores: The log-odds of real for each eval clip, in task order.

    Returns:
        The metrics that `rf-prompt evaluate --json` prints for the output of `write_scores`, with EERs in percent.

    Raises:
        InvalidArgumentError: `scores` does not have one finite value per eval clip, or a class is missing.
    """
    return summarize_trials(_create_trials(tasks, scores))


def _create_trials(tasks: Sequence[Task], scores: ArrayLike) -> pd.DataFrame:
    clips = [(task.name, clip) for task in tasks for clip in task.eval]
    # Upcast, so that the written digits parse to the same value as float32 and as float64.
    scores = np.asarray(scores, dtype=np.float32).astype(np.float64)
    if scores.shape != (len(clips),):
        raise InvalidArgumentError(f"Expected {len(clips):,} scores, one per eval clip, found shape {scores.shape}.")
    rows = [(clip.utt_id, task_name, clip.dataset, clip.generator, clip.label, clip.path) for task_name, clip in clips]
    return pd.DataFrame(rows, columns=["utt_id", "task", "dataset", "generator", "label", "path"]).assign(score=scores)
