"""The EER matrix of a continual run, whose row t holds the EERs after task t, and its summary metrics."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any


def compute_eer_matrix(
    by_task_rows: Iterable[Mapping[str, Mapping[str, Any]]], task_names: Sequence[str]
) -> list[list[float]]:
    """Return the full matrix, (after task, on task), from the `by_task` metrics recorded after each task."""
    return [[by_task[name]["eer"] for name in task_names] for by_task in by_task_rows]


def get_lower_triangle(matrix: Sequence[Sequence[float]]) -> list[list[float]]:
    """Return the EERs on learned tasks only: row t keeps tasks 1..t."""
    return [list(row[:task_count]) for task_count, row in enumerate(matrix, 1)]


def average_eer(matrix: Sequence[Sequence[float]]) -> float:
    """Compute the mean EER over all tasks after the last one was learned.

    Args:
        matrix: Row t holds the EERs on tasks 1..t after learning task t.

    Returns:
        The mean of the last row, in the unit of `matrix`.
    """
    return fmean(matrix[-1])


def average_forgetting(matrix: Sequence[Sequence[float]]) -> float | None:
    """Compute the mean increase of the earlier tasks' EERs, from their minimum to their final value.

    Args:
        matrix: Row t holds the EERs on tasks 1..t after learning task t.

    Returns:
        The mean increase, in the unit of `matrix`, or `None` if it has one row.
    """
    increases = [matrix[-1][task] - min(row[task] for row in matrix[task:]) for task in range(len(matrix) - 1)]
    return fmean(increases) if increases else None
