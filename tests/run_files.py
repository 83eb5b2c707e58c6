"""Readers of the files that a run writes."""

import json
from pathlib import Path

from safetensors.torch import load_file

from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.memory import read_memory_state


def read_results(directory):
    return json.loads(Path(directory, "results.json").read_text())


def read_files(directory):
    """Return the content of every file, by relative path."""
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_task_statistics(directory):
    """Return the statistics of each task of a saved memory, of any format."""
    checkpoint, weights = DetectorCheckpoint(Path(directory)), load_file(Path(directory, "adapter_model.safetensors"))
    names = [task.name for task in checkpoint.read_history().tasks]
    (center,) = (tensor for key, tensor in weights.items() if key.endswith("memory.center"))
    return read_memory_state(checkpoint.read_method_state(), checkpoint.read_config(), names, center).tasks


def sum_weights(tasks, split="train"):
    """Return the total example weight of the real class and of the fake class in the statistics `tasks`."""
    return [sum(float(getattr(task, split)[label].count) for task in tasks) for label in (0, 1)]
