"""The five protocols, each of which partitions one pool of clips into tasks."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from rf_prompt_peft.data.names import get_natural_sort_key
from rf_prompt_peft.data.preparing.paper import PAPER
from rf_prompt_peft.data.sampling import shuffle_rows
from rf_prompt_peft.data.validation import find_missing_classes
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.utils.error_collector import ErrorCollector

MAX_TASKS = 1000


def _assign_by_dataset_order(real: pd.DataFrame, fakes: pd.DataFrame, tasks: list[str]) -> pd.Series:
    """Assign the real clips of dataset i to task i."""
    datasets = list(_create_task_names(real, "dataset"))
    if len(datasets) != len(tasks):
        raise DatasetError(
            f"It assigns each task the real clips of one dataset, but the fakes form {len(tasks)} tasks "
            f"and the real clips come from {len(datasets)} datasets."
        )
    return real["dataset"].map(dict(zip(datasets, tasks, strict=True)))


def _assign_to_same_dataset(real: pd.DataFrame, fakes: pd.DataFrame, tasks: list[str]) -> pd.Series:
    """Assign real clips to the task of their dataset's fakes."""
    if unpaired := sorted(set(real["dataset"].unique()) ^ set(fakes["dataset"].unique())):
        raise DatasetError(f"It needs real and fake clips from every dataset; {', '.join(unpaired)} lacks one class.")
    return _assign_by_dataset_order(real, fakes, tasks)


def _assign_proportionally(real: pd.DataFrame, fakes: pd.DataFrame, tasks: list[str]) -> pd.Series:
    """Assign a dataset's real clips in proportion to its fakes in each task, by the largest remainder method."""
    fake_counts = fakes.groupby(["split", "dataset", "task"]).size().unstack(fill_value=0)[tasks]
    assignments = np.empty(len(real), dtype=object)
    for (split, dataset), indices in real.groupby(["split", "dataset"]).indices.items():
        if (split, dataset) not in fake_counts.index:
            raise DatasetError(f"It assigns real clips by their dataset's fakes; {dataset} has none in {split}.")
        weights = fake_counts.loc[split, dataset].to_numpy()
        counts, remainders = np.divmod(len(indices) * weights, weights.sum())
        counts[np.argsort(-remainders, kind="stable")[: len(indices) - counts.sum()]] += 1
        assignments[indices] = np.repeat(tasks, counts)
    return pd.Series(assignments, index=real.index, dtype="str")


def _assign_round_robin(real: pd.DataFrame, fakes: pd.DataFrame, tasks: list[str]) -> pd.Series:
    """Assign each task an equal fraction of every dataset. One cycle across datasets also balances the remainders."""
    positions = real.sort_values("dataset", kind="stable").groupby("split").cumcount()
    return (positions % len(tasks)).map(dict(enumerate(tasks)))


# For each protocol: the column that groups fakes into tasks, and the function that assigns real clips to them.
_RULES: dict[str, tuple[str, Callable[[pd.DataFrame, pd.DataFrame, list[str]], pd.Series]]] = {
    "protocol_1": ("dataset", _assign_to_same_dataset),
    "protocol_2": ("mechanism", _assign_by_dataset_order),
    "protocol_3": ("mechanism", _assign_proportionally),
    "protocol_4": ("dataset", _assign_round_robin),
    "rami": ("mechanism", _assign_round_robin),
}


def build_protocols(pool: pd.DataFrame, seed: int) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
    """Return `pool` with a `task` column for each feasible protocol, and the reason for skipping each other one."""
    pool = shuffle_rows(pool, seed).reset_index(drop=True)
    protocols, skip_reasons = {}, {}
    for name in _RULES:
        try:
            protocols[name] = _build_protocol(pool, name)
        except DatasetError as error:
            skip_reasons[name] = str(error)
    return protocols, skip_reasons


def _build_protocol(pool: pd.DataFrame, protocol: str) -> pd.DataFrame:
    column, assign_real_clips = _RULES[protocol]
    real, fakes = pool[pool["label"] == REAL], pool[pool["label"] == FAKE]
    names = _create_task_names(fakes, column)
    if not 1 <= len(names) <= MAX_TASKS:
        raise DatasetError(f"The fakes form {len(names):,} tasks by {column}; from 1 to {MAX_TASKS:,} are allowed.")
    fakes = fakes.assign(task=fakes[column].map(names))
    rows = pool.assign(task=pd.concat([fakes["task"], assign_real_clips(real, fakes, list(names.values()))]))
    rows = rows.sort_values("task", kind="stable")
    with ErrorCollector() as errors:
        errors.add("Splits would lack a class", find_missing_classes(rows), "Add clips to them, or merge tasks.")
    return rows


def _create_task_names(rows: pd.DataFrame, column: str) -> dict[str, str]:
    """Map each dataset or mechanism to a name that sorts in task order: the paper's first, then the rest by name."""
    known, present = PAPER[f"{column}_tasks"], set(rows[column].unique())
    values = [value for value in known if value in present] + sorted(present - known.keys(), key=get_natural_sort_key)
    prefix, digit_count = "a" if column == "dataset" else "b", len(str(len(values) - 1))
    return {value: f"{prefix}{index:0{digit_count}}_{known.get(value, value)}" for index, value in enumerate(values)}
