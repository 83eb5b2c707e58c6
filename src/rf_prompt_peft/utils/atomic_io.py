"""Atomic writes: after an interruption or a power failure, a path has its old content or its new content."""

import contextlib
import errno
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from safetensors import SafetensorError

from rf_prompt_peft.errors import OutputError

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def translate_disk_full_error(path: Path) -> Iterator[None]:
    """Convert a full disk, an exceeded quota or an exceeded file size limit to an `OutputError` that names `path`."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        if not _is_disk_full(error):
            raise
        raise OutputError(f"The disk is full at {path}. Free some space, then run the same command again.") from error


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _DISK_FULL_CODES
    # These have no errno attribute: safetensors and shutil quote the code, and torch.save names only its stream.
    codes = (pattern.format(code) for code in _DISK_FULL_CODES for pattern in ("(os error {})", "[Errno {}]"))
    return any(text in str(error) for text in (*codes, "PytorchStreamWriter", "unexpected pos", "iostream error"))


def replace_file(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.partial")
    with translate_disk_full_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            move_durably(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def replace_text_file(path: Path) -> Iterator[TextIO]:
    """Yield a file that replaces `path` on success. On failure it is kept, because it may hold hours of results."""
    temporary = path.with_name(f"{path.name}.partial")
    with translate_disk_full_error(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("w", encoding="utf-8", newline="") as file:
            yield file
        move_durably(temporary, path)


@contextlib.contextmanager
def replace_directory(path: Path, staging: Path) -> Iterator[Path]:
    """Yield `staging`, empty, which replaces `path` on success."""
    with _create_staging_directory(path, staging):
        yield staging
        if path.exists():
            # Deleting it in place would expose a partial directory.
            with _create_staging_directory(path, staging.with_name(f"{staging.name}-replaced")) as trash:
                path.rename(trash / path.name)
        move_durably(staging, path)


@contextlib.contextmanager
def create_directory(path: Path, last: str) -> Iterator[Path]:
    """Yield a staging directory whose files become those of `path`, the file `last` after all others.

    An existing `path` keeps its permissions. It must be empty, or hold the same result, complete or interrupted.
    """
    path = path.resolve()
    existed = path.is_dir()
    with _create_staging_directory(path, (path if existed else path.parent) / f".{path.name}.partial") as staging:
        yield staging
        if not path.exists():
            move_durably(staging, path)
            return
        names = sorted((file.name for file in staging.iterdir()), key=last.__eq__)
        identical = filecmp.cmpfiles(staging, path, names, shallow=False)[0]
        if len(identical) < len(names) and (not existed or set(os.listdir(path)) - {staging.name, *identical}):  # noqa: PTH208
            raise OutputError(f"{path} holds other files. Choose a new or empty directory.")
        for name in names:
            if name not in identical:
                move_durably(staging / name, path / name)


@contextlib.contextmanager
def populate_directory(path: Path, staging: Path, last: str) -> Iterator[Path]:
    """Yield `staging`, whose files then move into `path`. The file `last` is absent until all others have moved."""
    with _create_staging_directory(path, staging):
        yield staging
        (path / last).unlink(missing_ok=True)
        for file in sorted(staging.iterdir(), key=lambda file: file.name == last):
            move_durably(file, path / file.name)


@contextlib.contextmanager
def _create_staging_directory(path: Path, staging: Path) -> Iterator[Path]:
    with translate_disk_full_error(path):
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def move_durably(source: Path, target: Path) -> None:
    """Rename a file or directory, syncing its content before the rename and its new name after it."""
    for path in (*source.rglob("*"), source):
        _sync_path(path)
    source.replace(target)
    _sync_path(target.parent)


def _sync_path(path: Path) -> None:
    # Windows and some network file systems cannot sync a directory.
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
