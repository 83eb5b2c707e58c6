"""A study's table: the mean and standard deviation of each metric over seeds."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import NamedTuple

from rf_prompt_peft.report.names import strip_directories
from rf_prompt_peft.studies.results import MetricKey, RunResult
from rf_prompt_peft.studies.study import Cell, Options, Study, get_option_names

_ALWAYS_LISTED_SETTINGS = ("dataset", "model_name_or_path", "num_train_epochs")


class MetricSummary(NamedTuple):
    """One metric over seeds. The field names are the suffixes of the columns in `table.csv`."""

    mean: float
    # The sample standard deviation, or None for one seed.
    std: float | None
    paper: float | None


@dataclass(frozen=True)
class TableRow:
    cell: Cell
    seeds: list[int]
    summaries: dict[MetricKey, MetricSummary]
    # Why the row has no values, or fewer seeds than were started.
    note: str


@dataclass(frozen=True)
class Table:
    """The aggregated results of a study.

    Args:
        title: The study's title.
        axis_labels: The header of the row names and, if the study has columns, of the column names.
        metric_keys: The (metric, task) of each value column. The task is empty unless the metric is `tasks`.
        rows: One row per cell of the study.
        notes: The sentences that follow the table.
    """

    title: str
    axis_labels: list[str]
    metric_keys: list[MetricKey]
    rows: list[TableRow]
    notes: list[str]

    @property
    def has_paper_values(self) -> bool:
        return any(summary.paper is not None for row in self.rows for summary in row.summaries.values())


def build_table(
    study: Study,
    shared_options: Options,
    finished: Sequence[RunResult],
    unfinished: Sequence[tuple[Cell, int]],
    duplicates: Mapping[Cell, Cell],
) -> Table:
    rows = []
    for cell in study.cells:
        if runs := sorted((run for run in finished if run.cell == cell), key=lambda run: run.seed):
            note = ", ".join(f"seed {seed} not finished" for other, seed in unfinished if other == cell)
        else:
            note = f"same as {duplicates[cell]}" if cell in duplicates else "not finished"
        summaries = {key: _summarize_metric(runs, key) for key in (runs[0].metrics if runs else ())}
        rows.append(TableRow(cell, [run.seed for run in runs], summaries, note))
    available_keys = dict.fromkeys(key for row in rows for key in row.summaries)
    metric_keys = sorted(available_keys, key=lambda key: study.metrics.index(key[0]))
    labels = [_get_axis_label(study.rows, "row"), *[_get_axis_label(study.columns, "column")] * any(study.columns)]
    return Table(study.title, labels, metric_keys, rows, list(_iterate_notes(study, shared_options, finished)))


def _summarize_metric(runs: Sequence[RunResult], key: MetricKey) -> MetricSummary:
    values = [run.metrics[key] for run in runs]
    return MetricSummary(fmean(values), stdev(values) if len(values) > 1 else None, runs[0].paper_metrics.get(key))


def _get_axis_label(axis: Mapping[str, Options], default: str) -> str:
    names = get_option_names(axis)
    return names.pop() if len(names) == 1 else default


def _iterate_notes(study: Study, shared_options: Options, runs: Sequence[RunResult]) -> Iterator[str]:
    yield "In percent; lower is better. Each value is the mean over n seeds ± their sample standard deviation."
    if any(run.paper_metrics.keys() & run.metrics.keys() for run in runs):
        yield (
            "In parentheses is the paper's value, from one seed with the default options. The pool has the paper's "
            "clip counts; only the authors' manifests have the same clips."
        )
    if runs:
        names = {*_ALWAYS_LISTED_SETTINGS, *shared_options} - study.varied_options - {"seed"}
        settings = (
            f"{name} {value:g}" if isinstance(value, float) else f"{name} {strip_directories(str(value))}"
            for name, value in runs[0].results["settings"].items()
            if name in names
        )
        yield f"Every run has {', '.join(settings)}."
    # Only identical eval metrics reveal that a method ignores an option.
    cells_by_metrics = defaultdict(list)
    for run in runs:
        cells_by_metrics[run.seed, json.dumps(run.results["eval"])].append(str(run.cell))
    for group in dict.fromkeys(", ".join(cells) for cells in cells_by_metrics.values() if len(cells) > 1):
        yield f"These gave the same scores, so what differs between them had no effect: {group}."
