"""A task's `Trainer` checkpoints: each is written atomically, and only a complete one is resumed from."""

import contextlib
import io
import json
import logging
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

from accelerate import PartialState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import CheckpointError, FormatVersionError
from rf_prompt_peft.utils.atomic_io import replace_directory, translate_disk_full_error
from rf_prompt_peft.utils.distributed import broadcast_from_main, synchronize_errors

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def stage_checkpoint(directory: Path) -> Iterator[Path]:
    """Yield one staging directory to all ranks, and rename it to `directory` once all have written their files."""
    staging = directory.with_name("staging")
    with contextlib.ExitStack() as stack:
        with synchronize_errors() as is_main:
            if is_main:
                stack.enter_context(replace_directory(directory, staging))
        with synchronize_errors(), translate_disk_full_error(directory):
            yield staging
        with synchronize_errors():
            stack.close()


def find_resumable_checkpoint(directory: Path, has_method_state: bool) -> str | None:
    """Return the latest complete checkpoint. Later ones are removed, or rotation would keep them instead."""
    with synchronize_errors() as is_main:
        checkpoints = sort_checkpoints(str(directory)) if is_main else []
        while checkpoints and not _is_complete(Path(checkpoints[-1]), has_method_state):
            logger.warning("%s is incomplete, so its training is repeated.", checkpoints[-1])
            shutil.rmtree(checkpoints.pop())
    return broadcast_from_main(checkpoints[-1] if checkpoints else None)


def read_checkpoint_config(directory: Path) -> RFPromptConfig | None:
    """Return the adapter config of a checkpoint in `directory`, if one is readable."""
    for path in sorted(directory.glob("checkpoint-*")):
        with contextlib.suppress(CheckpointError, FileNotFoundError):
            return DetectorCheckpoint(path).read_config()
    return None


def _is_complete(checkpoint: Path, has_method_state: bool) -> bool:
    """A copy may be truncated, and Trainer silently resumes without a missing optimizer or RNG state.

    Other I/O errors may be transient and do not show that the checkpoint is corrupt, so they propagate.
    """
    rank_count = PartialState().num_processes
    rng_files = ["rng_state.pth"] if rank_count == 1 else [f"rng_state_{rank}.pth" for rank in range(rank_count)]
    try:
        best_path = json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())["best_model_checkpoint"]
        # The best checkpoint is located by name, because the run may have moved.
        for directory in {checkpoint, checkpoint.with_name(Path(best_path or checkpoint).name)}:
            DetectorCheckpoint(directory).read_config()
            DetectorCheckpoint(directory).validate_tensors(has_method_state)
        for file_name in (OPTIMIZER_NAME, SCHEDULER_NAME, *rng_files):
            zipfile.ZipFile(io.BytesIO((checkpoint / file_name).read_bytes()))
    except FormatVersionError:
        raise
    except (FileNotFoundError, ValueError, zipfile.BadZipFile):
        return False
    return True
