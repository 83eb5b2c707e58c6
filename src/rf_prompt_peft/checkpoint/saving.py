"""Saving a loaded detector with a new threshold."""

import logging
import math
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.checkpoint.detector_checkpoint import FILE_NAMES, DetectorCheckpoint
from rf_prompt_peft.checkpoint.method_state import METHOD_STATE_NAME
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError
from rf_prompt_peft.utils.atomic_io import create_directory

logger = logging.getLogger(__name__)


def save_detector(model: AdaptedModel, threshold: float, source: DetectorCheckpoint | None, directory: Path) -> None:
    """Save `model` with the history and method state of `source`, the checkpoint that it was loaded from."""
    if not math.isfinite(threshold):
        raise InvalidArgumentError(f"`threshold` is {threshold}; only a finite threshold can be saved.")
    with tempfile.TemporaryDirectory() as temporary:
        current, target = DetectorCheckpoint(Path(temporary)), DetectorCheckpoint(directory)
        current.save(model)
        config = replace(current.read_config(), threshold=float(threshold))
        if target.exists() and _has_same_weights(target, current):
            target.write_config(config)
            return
        origin = _select_origin(source, current)
        with create_directory(directory, last=CONFIG_NAME) as staging:
            for name in FILE_NAMES:
                if name != CONFIG_NAME and (origin.directory / name).exists():
                    # The method's state derives from private audio, so it keeps its permissions.
                    copy_file = shutil.copy if name == METHOD_STATE_NAME else shutil.copyfile
                    copy_file(origin.directory / name, staging / name)
            DetectorCheckpoint(staging).write_config(config)


def _select_origin(source: DetectorCheckpoint | None, current: DetectorCheckpoint) -> DetectorCheckpoint:
    """Return the checkpoint to copy files from. The history and the method state are valid only for their weights."""
    if source is None:
        return current
    if not _has_same_weights(source, current):
        logger.warning("The history and the method state are not saved: %s no longer has the model's weights.", source)
        return current
    if source.repo_id:
        # A snapshot's directory is named after its commit.
        return DetectorCheckpoint.resolve(source.repo_id, source.directory.name, for_training=True)
    return source


def _has_same_weights(checkpoint: DetectorCheckpoint, current: DetectorCheckpoint) -> bool:
    try:
        with checkpoint.open_tensors() as stored_file, current.open_tensors() as current_file:
            stored, expected = stored_file.get_tensors(), current_file.get_tensors()
    except CheckpointError:
        return False
    return stored.keys() == expected.keys() and all(torch.equal(stored[name], expected[name]) for name in stored)
