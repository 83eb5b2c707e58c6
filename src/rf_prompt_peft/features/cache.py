"""The on-disk cache of frozen features."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
import xxhash
from huggingface_hub.constants import HF_HOME
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

DEFAULT_MAX_GB = 40.0
# Disk space that is left for checkpoints and results.
_MIN_FREE_BYTES = 2 * 10**9
_SUFFIX = ".rf-features"
_TEMPORARY_PREFIX = "draft-"


class FeatureCache:
    """One memory-mapped safetensors file for each key. Any failure to read or write an entry is a cache miss.

    Each entry has a checksum, so none needs an fsync or a lock.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, max_gb: float = DEFAULT_MAX_GB) -> None:
        self.directory = Path(directory or os.getenv("RF_PROMPT_CACHE") or Path(HF_HOME, "rf-prompt")).expanduser()
        self.max_bytes = int(max_gb * 1e9)
        self._reserved_keys: set[str] = set()

    def reserve_entries(self, keys: Iterable[str], entry_bytes: int) -> None:
        """Reserve as many of the first `keys` as fit in `max_bytes`, and evict the least recently used other entries.

        Eviction at each write would, over repeated epochs, drop every entry just before its next use.
        """
        self._reserved_keys = set(list(dict.fromkeys(keys))[: self.max_bytes // entry_bytes])
        if not self._reserved_keys:
            return
        capacity = self.max_bytes - len(self._reserved_keys) * entry_bytes
        for path, stat in sorted(self._list_entries(), key=lambda entry: -entry[1].st_mtime):
            with contextlib.suppress(OSError):
                if path.stem in self._reserved_keys:
                    os.utime(path)
                # A killed process leaves temporary files. Removing one that another run is writing causes one miss.
                elif path.name.startswith(_TEMPORARY_PREFIX) or (capacity := capacity - stat.st_size) < 0:
                    path.unlink()

    def read(self, key: str) -> dict[str, Tensor] | None:
        if key not in self._reserved_keys:
            return None
        try:
            with safe_open(self._get_path(key), "pt") as file:
                tensors, metadata = file.get_tensors(), file.metadata()
        # torch opens the file a second time, and raises RuntimeError if another run has just evicted it.
        except (OSError, SafetensorError, RuntimeError):
            return None
        return tensors if metadata == _compute_checksum(key, tensors) else None

    def write(self, key: str, tensors: dict[str, Tensor]) -> None:
        if key not in self._reserved_keys:
            return
        with contextlib.suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self.directory).free > _MIN_FREE_BYTES:
                # `save_file` gives its temporary file a name that eviction could not distinguish from a user's file.
                descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, _TEMPORARY_PREFIX, self.directory)
                try:
                    with os.fdopen(descriptor, "wb") as file:
                        file.write(save(tensors, _compute_checksum(key, tensors)))
                    Path(temporary_path).replace(self._get_path(key))
                finally:
                    Path(temporary_path).unlink(missing_ok=True)

    def write_batch(self, keys: Sequence[str], batch: dict[str, Tensor]) -> None:
        """Write each row of `batch` under its key, after one copy to the host."""
        if not self._reserved_keys.isdisjoint(keys):
            batch = {name: tensor.cpu() for name, tensor in batch.items()}
            for row, key in enumerate(keys):
                self.write(key, {name: tensor[row].contiguous() for name, tensor in batch.items()})

    def get_usage(self) -> tuple[int, int]:
        """Return the number of entries and their total size in bytes."""
        sizes = [stat.st_size for _, stat in self._list_entries()]
        return len(sizes), sum(sizes)

    def clear(self) -> None:
        for path, _ in self._list_entries():
            path.unlink(missing_ok=True)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}{_SUFFIX}"

    def _list_entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.directory.glob(f"*{_SUFFIX}"):
            # Another run may evict it concurrently.
            with contextlib.suppress(OSError):
                yield path, path.stat()


def _compute_checksum(key: str, tensors: dict[str, Tensor]) -> dict[str, str]:
    digest = xxhash.xxh3_64(key.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return {"xxh3": digest.hexdigest()}
