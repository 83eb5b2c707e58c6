"""Discovery and loading of the runs in a study's output directory, whichever command produced them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.metrics import SCORES_NAME, evaluate_scores
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.studies.paper import is_comparable_to_paper
from rf_prompt_peft.studies.plan import Plan
from rf_prompt_peft.studies.study import Cell

# A metric's name and, for the metric `tasks`, the task's name.
MetricKey = tuple[str, str]


@dataclass(frozen=True)
class RunResult:
    cell: Cell
    seed: int
    results: dict[str, Any]
    metrics: dict[MetricKey, float]
    # Empty unless the run used the paper's pool and backbone.
    paper_metrics: dict[MetricKey, float]


def find_runs(output_dir: Path) -> dict[tuple[Cell, int], bool]:
    """Map the cell and seed of every started run to whether the run is finished."""
    runs = {}
    for path in sorted([*output_dir.glob("*/seed-*"), *output_dir.glob("*/*/seed-*")]):
        if (match := re.fullmatch(r"seed-(\d+)", path.name)) and RunDirectory(path).is_started():
            cell, seed = Cell(*map(unquote, path.parent.relative_to(output_dir).parts)), int(match[1])
            # A non-canonical name, such as `seed-007` or `a%2fb`, is not a directory that the study would use.
            if output_dir / cell.get_run_path(seed) == path:
                runs[cell, seed] = RunDirectory(path).read_results() is not None
    return runs


def validate_consistent_methods(runs: Iterable[RunResult]) -> None:
    """Require one method for all seeds of a cell. The study file cannot enforce this for an unlisted row."""
    first_runs: dict[Cell, RunResult] = {}
    for run in runs:
        first = first_runs.setdefault(run.cell, run)
        settings, first_settings = run.results["settings"], first.results["settings"]
        if any(settings.get(key) != first_settings.get(key) for key in ("method", "method_digest")):
            raise OutputError(
                f"Seeds {first.seed} and {run.seed} of {run.cell} ran different methods, or versions "
                "of a method's file. Move each to its own row directory."
            )


def read_run_result(plan: Plan, cell: Cell, seed: int) -> RunResult:
    directory, study = plan.get_run_directory(cell, seed), plan.study
    results = directory.read_results()
    assert results is not None
    study.add_unlisted_cell(cell, results["settings"])
    plan.validate_run_directory(cell, seed)
    run, *_ = plan.build_arguments(cell, seed)

    by_task = results["eval"]["by_task"]
    values = results | {"tasks": [group["eer"] for group in by_task.values()]}
    if "common_average_eer" in study.metrics:
        values |= evaluate_scores(directory.path / SCORES_NAME, common_groups=run.dataset).metrics
    if paper_values := study.paper.get(cell, {}):
        checkpoint = DetectorCheckpoint(directory.path / "adapter")
        # The detector may have been deleted to free disk space.
        num_layers = checkpoint.read_config().num_layers if checkpoint.exists() else None
        if not is_comparable_to_paper(study.get_cell_options(cell), run, plan.load_tasks(run, seed), num_layers):
            paper_values = {}
    metrics, paper_metrics = (_flatten_metrics(source, study.metrics, by_task) for source in (values, paper_values))
    return RunResult(cell, seed, results, metrics, paper_metrics)


def _flatten_metrics(values: dict[str, Any], metrics: list[str], tasks: Iterable[str]) -> dict[MetricKey, float]:
    flattened: dict[MetricKey, float] = {}
    for metric in metrics:
        if (value := values.get(metric)) is not None:
            task_values = zip(tasks, value, strict=False) if metric == "tasks" else [("", value)]
            flattened |= {(metric, task): task_value for task, task_value in task_values}
    return flattened
