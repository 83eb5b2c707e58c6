"""Execution of a study. Several commands may work in one output directory concurrently."""

import contextlib
import copy
import gc
import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils.memory import clear_device_cache
from filelock import FileLock, Timeout

from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.studies.formats import save_table
from rf_prompt_peft.studies.plan import Plan, resolve_shared_options, select_cells, select_seeds
from rf_prompt_peft.studies.reading import read_study
from rf_prompt_peft.studies.results import find_runs, read_run_result, validate_consistent_methods
from rf_prompt_peft.studies.study import Cell, Options, Study
from rf_prompt_peft.studies.table import Table, build_table
from rf_prompt_peft.training import run_continual
from rf_prompt_peft.utils.atomic_io import replace_file
from rf_prompt_peft.utils.distributed import broadcast_from_main

logger = logging.getLogger(__name__)


def run_study(
    study: Study | str | Path,
    output_dir: str | Path,
    *,
    rows: Sequence[str] = (),
    seeds: Sequence[int] = (),
    config: Options | None = None,
    **options: Any,
) -> Table:
    """Execute a study's unfinished runs, and write `table.md`, `table.csv` and `table.tex` in `output_dir`.

    All runs are validated before the first one trains.

    Args:
        study: A `Study`, the name of a shipped study, or the path of a YAML file.
        output_dir: The directory of the runs and the table. It belongs to one study.
        rows: The rows to run. Default: all.
        seeds: The seeds to run. Default: the study's.
        config: Options of `train` with lower precedence than `options` and than the options that the study varies.
        **options: Options of `train`, for every run.

    Returns:
        The table of all finished runs in `output_dir`, including those of other commands.

    Raises:
        InvalidArgumentError: The study or an option is invalid, or an option conflicts with the study's rows.
        OutputError: `output_dir` is a file, or holds another study or runs with other settings.
        RFPromptError: Any error of `run_continual`, prefixed with the row.
    """
    study = copy.deepcopy(study) if isinstance(study, Study) else read_study(study)
    config = config or {}
    plan = Plan(study, resolve_shared_options(study, options, config), Path(output_dir).expanduser())
    cells, seeds = select_cells(study, rows, options), select_seeds(study, seeds, options, config)
    if plan.output_dir.is_file():
        raise OutputError(f"{output_dir} is a file. Pass a directory as `output_dir`.")
    for cell in study.cells:
        with plan.add_cell_context(cell):
            # Only the selected cells require their data.
            (plan.compute_settings if cell in cells else plan.build_arguments)(cell, seeds[0])

    collector = _ResultCollector(plan)
    pending = _find_pending_runs(collector, cells, seeds)
    for number, (cell, seed) in enumerate(pending, 1):
        with _try_lock_run(plan.get_run_directory(cell, seed).path) as is_acquired:
            if not is_acquired:
                logger.info("Another command is running %s with seed %d.", cell, seed)
                continue
            collector.update_table()
            logger.info("Run %d of %d: %s, seed %d.", number, len(pending), cell, seed)
            with plan.add_cell_context(cell):
                run_continual(*plan.build_arguments(cell, seed))
        # A model is part of reference cycles, so it would otherwise stay in memory with the next one.
        clear_device_cache(garbage_collection=True)
    return collector.update_table()


class _ResultCollector:
    """Keeps the table consistent with the output directory. Each finished run is validated and read once."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.read_result = cache(partial(read_run_result, plan))
        self.duplicates = plan.find_duplicate_cells()
        self.study_name, self.marker_path = Path(plan.study.source).stem, plan.output_dir / ".study"
        stored_name = os.fsdecode(self.marker_path.read_bytes()) if self.marker_path.exists() else self.study_name
        if stored_name != self.study_name:
            raise OutputError(
                f"{plan.output_dir} holds the study '{stored_name}', whose table this one would replace. "
                f"Choose another `output_dir` or, if the study's file was only renamed, remove {self.marker_path}."
            )
        self.scan_runs()

    def scan_runs(self) -> None:
        # The other ranks may have listed the directory at a different time.
        runs = broadcast_from_main(find_runs(self.plan.output_dir))
        self.finished = {run: self.read_result(*run) for run, is_finished in runs.items() if is_finished}
        validate_consistent_methods(self.finished.values())
        self.unfinished = [run for run in runs if run not in self.finished]

    def update_table(self) -> Table:
        plan, is_main = self.plan, PartialState().is_main_process
        # Scanning under the lock ensures that the last table written includes every command's runs.
        with _create_lock(plan.output_dir / "table") if is_main else contextlib.nullcontext():
            self.scan_runs()
            finished = list(self.finished.values())
            table = build_table(plan.study, plan.shared_options, finished, self.unfinished, self.duplicates)
            if is_main:
                replace_file(self.marker_path, os.fsencode(self.study_name))
                save_table(table, plan.output_dir)
        return table


def _find_pending_runs(collector: _ResultCollector, cells: list[Cell], seeds: list[int]) -> list[tuple[Cell, int]]:
    """Return the requested runs that are not finished, after validating all of them."""
    plan, duplicates = collector.plan, collector.duplicates
    for cell in filter(duplicates.__contains__, cells):
        logger.warning("With these options %s is equivalent to %s, which is run for both.", cell, duplicates[cell])
    requested = dict.fromkeys((duplicates.get(cell, cell), seed) for cell in cells for seed in seeds)
    pending = [run for run in requested if run not in collector.finished]
    logger.info("%d of %d runs are finished.", len(requested) - len(pending), len(requested))
    for cell, seed in [*pending, *(run for run in collector.unfinished if run[0] in plan.study.cells)]:
        plan.validate_run_directory(cell, seed)
    for cell in dict.fromkeys(cell for cell, _ in pending):
        plan.validate_cell(cell)
        gc.collect()
    return pending


@contextlib.contextmanager
def _try_lock_run(directory: Path) -> Iterator[bool]:
    """Yield whether the main rank acquired the run's lock, which another command may hold."""
    with contextlib.ExitStack() as stack:
        is_acquired = False
        if PartialState().is_main_process:
            with contextlib.suppress(Timeout):
                stack.enter_context(_create_lock(directory).acquire(blocking=False))
                is_acquired = True
        yield broadcast_from_main(is_acquired)


def _create_lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
