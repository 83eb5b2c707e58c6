"""Saved detectors: the adapter, its task history and its method's state."""

from rf_prompt_peft.checkpoint.detector_checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.editing import merge_detectors, unlearn_task
from rf_prompt_peft.checkpoint.history import History, LearnedTask

__all__ = ["DetectorCheckpoint", "History", "LearnedTask", "merge_detectors", "unlearn_task"]
