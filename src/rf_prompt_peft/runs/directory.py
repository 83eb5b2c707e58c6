"""The files of a run."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from peft.utils import CONFIG_NAME

from rf_prompt_peft.errors import CheckpointError, DatasetError, OutputError, check_format_version
from rf_prompt_peft.metrics import SCORES_NAME
from rf_prompt_peft.runs.settings import describe_differences, omit_local_backbone
from rf_prompt_peft.utils.atomic_io import (
    populate_directory,
    replace_directory,
    replace_file,
    translate_disk_full_error,
)
from rf_prompt_peft.utils.distributed import synchronize_errors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SETTINGS_NAME, _RESULTS_NAME = "run.json", "results.json"


class RunDirectory:
    """A run on disk. Each task's directory and the run's results are written atomically.

        run.json                the settings, which a resumed run must repeat
        task-N/                 adapter/, scores.csv and results.json after task N
        checkpoints/            those of the task in progress
        adapter/, scores.csv    those of the last task
        report.html
        results.json            written last
        .lock                   present until the run is finished and its checkpoints are removed

    A run of `teach` has one task, and its adapter's files are in the directory itself.

    Args:
        path: The directory, which need not exist.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def get_task_directory(self, index: int) -> Path:
        """Return the directory of the task with the 0-based `index`."""
        return self.path / f"task-{index + 1}"

    def get_checkpoint_directory(self, index: int) -> Path:
        """Return the directory of the `Trainer` checkpoints of the task with the 0-based `index`."""
        return self.path / "checkpoints" / self.get_task_directory(index).name

    @contextlib.contextmanager
    def acquire_lock(self, settings: dict[str, Any], extra_patterns: Sequence[str] = ()) -> Iterator[dict | None]:
        """Lock the directory on the main rank, to start or resume a run. The lock ends with its process.

        All ranks must call it. The arguments are those of `check_settings`.

        Yields:
            The run's results, or `None` if it is unfinished.

        Raises:
            OutputError: Another command holds the lock, the directory holds other work, or the disk is full.
        """
        with translate_disk_full_error(self.path), contextlib.ExitStack() as stack:
            with synchronize_errors() as is_main, translate_disk_full_error(self.path):
                if is_main:
                    stack.enter_context(self._acquire_file_lock(settings, extra_patterns))
            if (results := self.read_results()) is not None:
                logger.info("%s holds this run, finished.", self.path)
            yield results

    @contextlib.contextmanager
    def _acquire_file_lock(self, settings: dict[str, Any], extra_patterns: Sequence[str]) -> Iterator[None]:
        # Also checked before locking, so that a rejected or finished run needs no write access.
        self.check_settings(settings, extra_patterns)
        lock_path = self.path / ".lock"
        if self.read_results() is not None and not lock_path.exists():
            yield
            return
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_path).acquire(blocking=False)
        except Timeout:
            raise OutputError(
                f"Another command is writing to {self.path}. Wait for it to end, or choose another `output_dir`."
            ) from None
        with lock:
            self.check_settings(settings, extra_patterns)
            if self.read_results() is None:
                _write_json(self.path / _SETTINGS_NAME, {"settings": settings})
            try:
                yield
            except DatasetError:
                # Data that is rejected before any progress leaves no file.
                if not self.has_outputs(extra_patterns):
                    self._remove_checkpoints()
                    with contextlib.suppress(OSError):
                        (self.path / _SETTINGS_NAME).unlink()
                        lock_path.unlink()
                        if is_new:
                            self.path.rmdir()
                raise
            if self.read_results() is None:
                return
            self._remove_checkpoints()
        # Before the run is finished, unlinking would let two commands lock different inodes and both write.
        lock_path.unlink(missing_ok=True)

    def check_settings(self, settings: dict[str, Any], extra_patterns: Sequence[str] = ()) -> None:
        """Check that a run with `settings` can write here.

        Args:
            settings: The settings of the run.
            extra_patterns: Glob patterns of other files that the run writes.

        Raises:
            OutputError: The directory holds a run with other settings, or other files that would be overwritten.
            CheckpointError: An unfinished run lacks one of its earlier tasks.
        """
        if self.path.is_file():
            raise OutputError(f"{self.path} is a file. Pass a directory as `output_dir`.")
        saved = self.read_settings()
        if not self.has_outputs(extra_patterns):
            return
        if saved is None:
            raise OutputError(f"{self.path} holds files that a run would overwrite. Choose another `output_dir`.")
        if self.read_results() is None:
            settings, finished_count = omit_local_backbone(saved, settings), len(self.list_adapters())
            if sum(path.name.removeprefix("task-").isdecimal() for path in self.path.glob("task-*")) > finished_count:
                raise CheckpointError(
                    f"{self.get_task_directory(finished_count)} is missing, and later tasks depend on it. "
                    "Restore it, or also remove the later tasks' directories."
                )
        if differences := describe_differences(saved, settings):
            raise OutputError(
                f"{self.path} holds a run with other settings: {'; '.join(differences)}. "
                "Repeat its settings to resume it, or choose another `output_dir`."
            )

    def has_outputs(self, extra_patterns: Sequence[str] = ()) -> bool:
        """Return whether the directory holds files that a run writes, or that match `extra_patterns`."""
        patterns = ("adapter", _RESULTS_NAME, SCORES_NAME, "task-*", "checkpoints/*/*", *extra_patterns)
        return any(any(self.path.glob(pattern)) for pattern in patterns)

    def is_started(self) -> bool:
        """Return whether `run.json` exists."""
        return (self.path / _SETTINGS_NAME).is_file()

    def read_settings(self) -> dict[str, Any] | None:
        """Return the settings in `run.json`, or `None` if the run has not started."""
        return _read_json(self.path / _SETTINGS_NAME).get("settings") if self.is_started() else None

    def read_results(self) -> dict[str, Any] | None:
        """Return the content of `results.json`, or `None` if the run is unfinished."""
        return _read_json(self.path / _RESULTS_NAME) if (self.path / _RESULTS_NAME).exists() else None

    def read_task_results(self) -> list[dict[str, Any]]:
        """Return the results of each finished task."""
        remedy = "Restore it, or remove that task's directory and the later ones to repeat them."
        return [_read_json(adapter.parent / _RESULTS_NAME, remedy) for adapter in self.list_adapters()]

    def list_adapters(self) -> list[Path]:
        """Return the adapter directory of each finished task."""
        return [directory / "adapter" for directory in takewhile(Path.exists, map(self.get_task_directory, count()))]

    @contextlib.contextmanager
    def stage_task(self, index: int, results: dict[str, Any]) -> Iterator[Path]:
        """Yield a staging directory for a task's adapter and scores, which becomes the task's directory on exit."""
        with replace_directory(self.get_task_directory(index), self._get_staging_directory(index)) as staging:
            yield staging
            _write_json(staging / _RESULTS_NAME, results)
        self._remove_checkpoints()

    def finish_run(self, results: dict[str, Any]) -> None:
        """Copy the last task's adapter and scores to the top level, and write `results.json`."""
        last_index = len(self.list_adapters()) - 1
        with replace_directory(self.path / "adapter", self._get_staging_directory(last_index)) as staging:
            shutil.copytree(self.get_task_directory(last_index) / "adapter", staging, dirs_exist_ok=True)
        replace_file(self.path / SCORES_NAME, (self.get_task_directory(last_index) / SCORES_NAME).read_bytes())
        _write_json(self.path / _RESULTS_NAME, results)

    @contextlib.contextmanager
    def stage_detector(self, index: int, results: dict[str, Any]) -> Iterator[Path]:
        """Yield a staging directory for the detector of `teach`, whose files move to the top level on exit."""
        # The config moves last, because an adapter cannot be loaded without it.
        with populate_directory(self.path, self._get_staging_directory(index), last=CONFIG_NAME) as staging:
            yield staging
        _write_json(self.path / _RESULTS_NAME, results)

    def _get_staging_directory(self, index: int) -> Path:
        return self.get_checkpoint_directory(index) / "finished"

    def _remove_checkpoints(self) -> None:
        for directory in list(self.path.glob("checkpoints/task-*")):
            shutil.rmtree(directory, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.path / "checkpoints").rmdir()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    replace_file(path, (json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n").encode())


def _read_json(path: Path, remedy: str = "Choose another `output_dir`.") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is corrupt or not from a run. {remedy}") from error
    check_format_version(path, version, FORMAT_VERSION)
    return content
