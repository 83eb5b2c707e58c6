"""Removing a task from a memory, and merging memories. Neither needs audio or the backbone."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from peft.utils import CONFIG_NAME
from torch import Tensor

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.calibration import fit_gaussian_scale
from rf_prompt_peft.checkpoint.detector_checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.history import History, LearnedTask
from rf_prompt_peft.checkpoint.memory import read_memory_state, solve_memory
from rf_prompt_peft.checkpoint.method_state import pack_state
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError, add_error_context
from rf_prompt_peft.labels import CLASS_NAMES
from rf_prompt_peft.memory import MemoryState, TaskStatistics
from rf_prompt_peft.memory.state import FORMAT_VERSION
from rf_prompt_peft.utils.atomic_io import create_directory

logger = logging.getLogger(__name__)

DetectorName = str | os.PathLike[str]


def unlearn_task(detector: DetectorName, name: str, output_dir: DetectorName, revision: str | None = None) -> History:
    """Write the memory that never learned one task. The original is not modified.

    Args:
        detector: A memory's directory or Hub id, with its `method.safetensors`.
        name: The task to remove.
        output_dir: A new or empty directory.
        revision: A Hub revision.

    Returns:
        The new detector's history. The metrics of the tasks after the removed one are cleared.

    Raises:
        InvalidArgumentError: There is no such task, it cannot be separated, or a class would have no data left.
        CheckpointError: The detector is not a memory alone, or its state is missing or corrupt.
        OutputError: `output_dir` holds other files.
    """
    memory = SavedMemory.read(detector, revision)
    removed = next((task for task in memory.state.tasks if name in task.names), None)
    if removed is None:
        names = ", ".join(repr(known) for task in memory.state.tasks for known in task.names)
        raise InvalidArgumentError(f"{detector} has no task {name!r}. Pass one of these as `name`: {names}.")
    if len(removed.names) > 1:
        raise InvalidArgumentError(
            f"{detector} learned {', '.join(map(repr, removed.names))} in an earlier format, which stored them as one "
            f"block, so {name!r} cannot be removed. Learn the other tasks again in a new detector."
        )
    tasks = [task for task in memory.state.tasks if task is not removed]
    for label, class_name in enumerate(CLASS_NAMES):
        if not any(label in task.train for task in tasks):
            raise InvalidArgumentError(f"Without {name!r}, {detector} has no {class_name} audio. Learn some first.")
    return memory.write_tasks(tasks, Path(output_dir))


def merge_detectors(detectors: Sequence[DetectorName], output_dir: DetectorName) -> History:
    """Write the memory that learned the tasks of all `detectors`. A task that they share counts once.

    A task is identified by its audio. If its name, seed or augmentation differs, the earliest detector's is kept.

    Args:
        detectors: Two or more memories' directories or Hub ids, with their `method.safetensors`.
        output_dir: A new or empty directory.

    Returns:
        The new detector's history. Only the first detector's tasks keep their metrics.

    Raises:
        InvalidArgumentError: There are fewer than two detectors.
        CheckpointError: A detector is not a memory alone, their features differ, or different tasks share a name.
        OutputError: `output_dir` holds other files.
    """
    if len(detectors) < 2:
        raise InvalidArgumentError(f"Merging requires at least 2 detectors, and there are {len(detectors)}.")
    first, *others = map(SavedMemory.read, detectors)
    tasks = list(first.state.tasks)
    for detector, other in zip(detectors[1:], others, strict=True):
        subject = f"{detectors[0]} and {detector} cannot be merged"
        if other.state.spec != first.state.spec:
            differences = first.state.spec.describe_differences(other.state.spec)
            raise CheckpointError(f"{subject}: {differences}. Learn the tasks with the same backbone and layers.")
        # One detector may have learned the same audio under two names, and both tasks are kept.
        names_by_digest = {task.digest: task.names for task in tasks}
        for task in other.state.tasks:
            if task.digest in names_by_digest:
                message = "%s of %s has the audio of %s, which is already included."
                logger.info(message, task.names, detector, names_by_digest[task.digest])
            elif names := {name for known in tasks for name in known.names}.intersection(task.names):
                raise CheckpointError(
                    f"{subject}: the name {min(names)!r} is used for different audio. "
                    "Unlearn that task from one detector, or learn it under another name."
                )
            else:
                tasks.append(task)
    return first.write_tasks(tasks, Path(output_dir))


@dataclass(frozen=True)
class SavedMemory:
    """The files of a detector of the method `memory`, parsed."""

    config: RFPromptConfig
    history: History
    state: MemoryState
    weights: dict[str, Tensor]
    # The start of the memory's keys in `weights`.
    prefix: str

    @classmethod
    def read(cls, name: DetectorName | None, revision: str | None = None) -> Self:
        checkpoint = DetectorCheckpoint.resolve(name, revision, for_training=True)
        config, history = checkpoint.read_config(), checkpoint.read_history(1)
        if config.head != "none":
            raise CheckpointError(
                f"{name} has weights that were trained by gradient descent, whose tasks cannot be separated. "
                "Only detectors of the method 'memory' can be unlearned or merged."
            )
        with checkpoint.open_tensors() as file:
            weights = file.get_tensors()
        prefix = next(key for key in weights if key.endswith(".center")).removesuffix("center")
        packed, names = checkpoint.read_method_state(), [task.name for task in history.tasks]
        with add_error_context(name):
            state = read_memory_state(packed, config, names, weights[f"{prefix}center"])
        return cls(config, history, state, weights, prefix)

    def write_tasks(self, tasks: list[TaskStatistics], output_dir: Path) -> History:
        """Solve every weight again from `tasks` alone, and write the detector atomically."""
        state, config = MemoryState(self.state.spec, tasks), self.config
        buffers, solution = solve_memory(state, config)
        config.score_scale, config.score_offset = fit_gaussian_scale(solution.dev_moments), 0.0
        config.reset_threshold()
        buffers["head_weight"] = self.weights[f"{self.prefix}head_weight"]
        # A task's metrics stay valid only if the tasks up to it are unchanged.
        names, old_names = [name for task in tasks for name in task.names], [task.name for task in self.history.tasks]
        learned_tasks = [
            self.history.tasks[index] if names[: index + 1] == old_names[: index + 1] else LearnedTask(name)
            for index, name in enumerate(names)
        ]
        history = History(self.history.method or "memory", learned_tasks)
        with create_directory(output_dir.expanduser(), last=CONFIG_NAME) as staging:
            weights = {self.prefix + name: buffer for name, buffer in buffers.items()}
            method_state = pack_state(state.to_tensors(), FORMAT_VERSION)
            DetectorCheckpoint(staging).write_files(config, weights, method_state, history)
        return history
