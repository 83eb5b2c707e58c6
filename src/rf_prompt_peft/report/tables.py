"""The page's tables, which hold the values behind its plots."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rf_prompt_peft.report.names import number_names, strip_directories
from rf_prompt_peft.report.reading import EEREstimate, Run

_MISSING = "\N{EN DASH}"


@dataclass(frozen=True)
class Table:
    """A table that has a `title` is collapsed under it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    # The (row, column) indices of the cells to highlight.
    best_cells: set[tuple[int, int]] = field(default_factory=set)
    is_numeric: bool = True


def build_summary_table(runs: Sequence[Run], highlight_best: bool) -> Table:
    header = ["Run", "Method", "Pooled EER %", "Average EER %", "Forgetting", "minDCF", "actDCF", "Cllr"]
    rows, values = [], []
    for run in runs:
        eers = [run.results["average_eer"], run.results["average_forgetting"]]
        costs = [run.results["eval"][name] for name in ("min_dcf", "act_dcf", "cllr")]
        cells = [_format_estimate(run.pooled_eer), *map(format_number, eers), *(f"{cost:.3f}" for cost in costs)]
        rows.append([run.name, format_setting(run.results["settings"].get("method")), *cells])
        values.append([run.pooled_eer.eer, *eers, *costs])
    frame = pd.DataFrame(values, dtype=float)
    minima = zip(*frame.eq(frame.min()).to_numpy().nonzero(), strict=True)
    return Table(header, rows, best_cells={(row, column + 2) for row, column in minima if highlight_best})


def build_group_tables(runs: Sequence[Run]) -> list[Table]:
    """Build the tables of the final EER by task and by source dataset."""
    tables = []
    for column in ("task", "dataset"):
        groups_by_run = [run.results["eval"][f"by_{column}"] for run in runs]
        names = dict.fromkeys(name for groups in groups_by_run for name in groups)
        rows = [[name, *(_format_group(groups.get(name)) for groups in groups_by_run)] for name in names]
        title = f"Final EER by {column}, with real + fake clips"
        tables.append(Table([column.capitalize(), *_get_eer_headers(runs)], rows, title))
    return tables


def build_matrix_table(run: Run) -> Table:
    names = ["all tasks"] if run.is_joint else number_names(run.tasks)
    cells = np.char.mod(np.where(run.unlearned_mask, "(%.2f)", "%.2f"), run.eer_matrix).tolist()
    header = ["After learning", *(f"on {index + 1}" for index in range(len(run.tasks)))]
    return Table(header, [[name, *row] for name, row in zip(names, cells, strict=True)], "EER matrix values")


def build_generator_table(runs: Sequence[Run], labels: dict[str, str]) -> Table:
    rows = [[labels[name], *(_format_estimate(run.eer_by_generator.get(name)) for run in runs)] for name in labels]
    return Table(["Generator (fakes)", *_get_eer_headers(runs)], rows, "EER of every generator, with intervals")


def build_setting_tables(runs: Sequence[Run]) -> list[Table]:
    """Build the tables of the settings and library versions that differ between the runs, and of the common ones."""
    nested_settings = (run.results["settings"] | run.results.get("versions", {}) for run in runs)
    settings_by_run = [pd.json_normalize(settings).to_dict("records")[0] for settings in nested_settings]
    differing_rows, common_rows = [], []
    for name in dict.fromkeys(name for settings in settings_by_run for name in settings):
        # Compared before formatting, because different paths can have the same last component.
        values = [settings.get(name) for settings in settings_by_run]
        if all(value == values[0] for value in values):
            common_rows.append([name, format_setting(values[0])])
        else:
            differing_rows.append([name, *map(format_setting, values)])
    title = "Settings common to all runs" if len(runs) > 1 else "All settings and library versions"
    return [
        Table(["Differing setting", *(run.name for run in runs)], differing_rows, is_numeric=False),
        Table(["Setting", "Value"], common_rows, title, is_numeric=False),
    ]


def format_setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(format_setting, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    return _MISSING if value is None else strip_directories(str(value))


def format_number(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.2f}"


def _get_eer_headers(runs: Sequence[Run]) -> list[str]:
    return [run.name for run in runs] if len(runs) > 1 else ["EER %"]


def _format_estimate(estimate: EEREstimate | None) -> str:
    return f"{estimate.eer:.2f} ({estimate.low:.1f} to {estimate.high:.1f})" if estimate else _MISSING


def _format_group(group: dict[str, Any] | None) -> str:
    return f"{format_number(group['eer'])} ({group['real']:,} + {group['fake']:,})" if group else _MISSING
