"""The cells and seeds that a study runs, and each run's arguments, resolved and validated without training."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.backbone.loading import load_backbone_config
from rf_prompt_peft.data import Task, limit_fakes, load_tasks
from rf_prompt_peft.errors import InvalidArgumentError, RFPromptError, add_error_context
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.methods import create_method
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.studies.study import Cell, Options, Study, get_option_names
from rf_prompt_peft.training import ContinualArguments, RunArguments
from rf_prompt_peft.training.learner import create_model
from rf_prompt_peft.training.options import build_arguments
from rf_prompt_peft.training.recordings import (
    RecordingIndex,
    compute_speech_digest,
    index_recordings,
    list_training_paths,
)
from rf_prompt_peft.training.results import get_run_settings

logger = logging.getLogger(__name__)


class Plan:
    """All ranks must make the same calls, because computing the audio digests is a collective operation."""

    def __init__(self, study: Study, shared_options: Options, output_dir: Path) -> None:
        self.study, self.shared_options, self.output_dir = study, shared_options, output_dir
        # A study has many runs and few datasets, so each dataset is decoded once, and loaded once per seed.
        self._audio_digests: dict[str, str] = {}
        self._recording_indices: dict[str, RecordingIndex] = {}
        self._load_tasks = cache(load_tasks)
        self._get_num_layers = cache(lambda backbone: load_backbone_config(backbone).num_hidden_layers)

    def get_run_directory(self, cell: Cell, seed: int) -> RunDirectory:
        return RunDirectory(self.output_dir / cell.get_run_path(seed))

    def add_cell_context(self, cell: Cell) -> contextlib.AbstractContextManager[None]:
        return add_error_context(f"{self.study.source}, row {cell}")

    def build_arguments(self, cell: Cell, seed: int) -> tuple[RunArguments, ContinualArguments, PromptSettings]:
        """Build the arguments of `run_continual`."""
        options = self.shared_options | self.study.get_cell_options(cell)
        options |= {"seed": seed, "output_dir": str(self.get_run_directory(cell, seed).path)}
        run, args, prompts = build_arguments((RunArguments, ContinualArguments, PromptSettings), options)
        prompts.validate()
        if args.push_to_hub:
            raise InvalidArgumentError(
                "All runs would push to one repository. Omit `push_to_hub`, and run `rf-prompt push` afterwards."
            )
        if run.dataset is None:
            raise InvalidArgumentError("No dataset was given. Pass one as `dataset`.")
        if not isinstance(run.dataset, str | os.PathLike):
            raise InvalidArgumentError(f"`dataset` is a {type(run.dataset).__name__}. A study needs a path or Hub id.")
        return run, args, prompts

    def load_tasks(self, run: RunArguments, seed: int) -> list[Task]:
        """Load the run's tasks, without applying `unique_fakes`. `seed` samples a missing split."""
        return self._load_tasks(run.dataset, run.protocol, run.data_root, seed)

    def compute_settings(self, cell: Cell, seed: int) -> dict[str, Any]:
        """Compute the settings that the run records in its directory."""
        run, args, prompts = self.build_arguments(cell, seed)
        tasks = self.load_tasks(run, seed)
        paths = [clip.path for task in tasks for clip in (*task.train, *task.dev, *task.eval)]
        if new_paths := [path for path in paths if path not in self._audio_digests]:
            self._audio_digests |= compute_audio_digests(new_paths, progress=args.shows_progress)
        if run.unique_fakes is not None:
            tasks = [limit_fakes(task, run.unique_fakes, seed) for task in tasks]
        settings = get_run_settings(run, prompts, args, tasks, self._audio_digests)
        if run.all_windows:
            new_paths = [path for path in list_training_paths(tasks) if path not in self._recording_indices]
            self._recording_indices |= index_recordings(new_paths, args.shows_progress)
            settings["speech_digest"] = compute_speech_digest(tasks, self._recording_indices)
        return settings

    def validate_run_directory(self, cell: Cell, seed: int) -> None:
        """Reject an existing run with other settings, because one table must not mix them."""
        with self.add_cell_context(cell):
            settings = self.compute_settings(cell, seed)
        if "method" in self.study.varied_options and self.study.unlisted_names.intersection(cell):
            del settings["method"]
        with add_error_context("All runs in one table must share their dataset and budget"):
            self.get_run_directory(cell, seed).check_settings(settings)

    def validate_cell(self, cell: Cell) -> None:
        """Raise the errors that would stop the run before its first step, such as an unsupported backbone."""
        with self.add_cell_context(cell):
            run, args, prompts = self.build_arguments(cell, 0)
            create_model(run.model_name_or_path, prompts, create_method(run.method), args.seed)
            if "common_average_eer" in self.study.metrics:
                self._load_tasks(run.dataset, "rami", run.data_root)

    def find_duplicate_cells(self) -> dict[Cell, Cell]:
        """Map each cell to the last cell that is equivalent on this dataset and backbone, if that is another one."""
        keys = {}
        for cell in self.study.cells:
            # A protocol that the dataset lacks is an error only if its row is selected.
            with contextlib.suppress(RFPromptError):
                keys[cell] = self._serialize_effective_settings(cell)
        last_cells = {key: cell for cell, key in keys.items()}
        return {cell: last_cells[key] for cell, key in keys.items() if last_cells[key] != cell}

    def _serialize_effective_settings(self, cell: Cell) -> str:
        # The dataset digest already reflects whether `unique_fakes` removed any clip.
        settings = self.compute_settings(cell, 0) | {"unique_fakes": None}
        num_layers, backbone = settings["num_layers"], settings["model_name_or_path"]
        for name in ("real_loss_layers", "orthogonality_loss_layers"):
            if settings[name] and settings[name] >= (num_layers or self._get_num_layers(backbone)):
                settings[name] = None
        return json.dumps(settings)


def resolve_shared_options(study: Study, overrides: Options, config: Options) -> Options:
    """Return the options of every run, before its row and column apply. `overrides` has precedence over `config`."""
    for name in overrides.keys() & get_option_names(study.rows):
        if any(str(row.get(name)) != str(overrides[name]) for row in study.rows.values()):
            raise InvalidArgumentError(
                f"The rows of {study.source} set {name}, so `{name}` cannot apply to every run. "
                "Omit it and select with `rows`, or write your own study."
            )
    # A config file describes a single run, so it commonly names a method and a backbone.
    if ignored := sorted(config.keys() & study.varied_options):
        logger.info("%s overrides the config file's %s.", study.source, ", ".join(ignored))
    caller_options = config | overrides
    return study.options | {name: caller_options[name] for name in caller_options if name not in study.varied_options}


def select_cells(study: Study, rows: Sequence[str], overrides: Options) -> list[Cell]:
    if unknown := ", ".join(row for row in rows if row not in study.rows):
        raise InvalidArgumentError(f"{study.source} has no row {unknown}. Choose from: {', '.join(study.rows)}.")
    return [Cell(row, column) for column in _select_columns(study, overrides) for row in rows or study.rows]


def select_seeds(study: Study, seeds: Sequence[int], overrides: Options, config: Options) -> list[int]:
    if seeds and "seed" in overrides:
        raise InvalidArgumentError("`seed` and `seeds` were both given. Keep `seeds`.")
    seed = (config | overrides).get("seed")
    if not all(str(value).isdecimal() for value in seeds or [seed or 0]):
        raise InvalidArgumentError(f"The seed is {list(seeds) or seed}. Pass non-negative integers.")
    return list(map(int, seeds or (study.seeds if seed is None else [seed])))


def _select_columns(study: Study, overrides: Options) -> list[str]:
    """An override of the option that the columns vary selects the column with that value, or adds such a column."""
    varied_options = get_option_names(study.columns)
    if not overrides.keys() & varied_options:
        return list(study.columns)
    name, *other_names = sorted(varied_options, key=lambda name: name not in overrides)
    if other_names:
        raise InvalidArgumentError(
            f"The columns of {study.source} set {name} together with {', '.join(other_names)}, so `{name}` cannot "
            "apply to every run. Omit it, or write your own study."
        )
    value = str(overrides[name])
    column = next((column for column, options in study.columns.items() if str(options.get(name)) == value), None)
    if column is None:
        column = Path(value).name if Path(value).name not in ("", *study.columns) else f"{name}={value}"
        study.columns[column] = {name: overrides[name]}
    logger.info("The columns of %s vary %s, so only the column %s is run.", study.source, name, column)
    return [column]
