"""The cache of frozen features in a GPU's memory."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

# The memory that is left for the activations of a training step.
_MIN_FREE_BYTES = 12 * 10**9


def measure_cache_capacity(device: torch.device) -> int:
    """Return the bytes that features may occupy on `device`. A CPU needs none: it has the page cache."""
    if device.type != "cuda":
        return 0
    return max(0, torch.cuda.mem_get_info(device)[0] - _MIN_FREE_BYTES) // 2


class DeviceCache:
    """Keeps entries on the device that computed them. Only `reserve_entries` evicts."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.reserved_keys: set[str] = set()
        # Separate from the entries, so that a data loader worker needs no tensor of the device.
        self.resident_keys: set[str] = set()
        self._entries: dict[str, dict[str, Tensor]] = {}

    def reserve_entries(self, keys: Iterable[str], entry_bytes: int) -> None:
        """Reserve as many of the first `keys` as fit in `max_bytes`, and evict all other entries."""
        self.reserved_keys = set(list(dict.fromkeys(keys))[: self.max_bytes // entry_bytes])
        self.resident_keys &= self.reserved_keys
        self._entries = {key: self._entries[key] for key in self.resident_keys}

    def read_batch(self, keys: Sequence[str]) -> dict[str, Tensor]:
        return {name: torch.stack([self._entries[key][name] for key in keys]) for name in self._entries[keys[0]]}

    def write_batch(self, keys: Sequence[str], batch: dict[str, Tensor]) -> None:
        for row, key in enumerate(keys):
            if key in self.reserved_keys:
                # A view would keep the entire batch allocated.
                self._entries[key] = {name: tensor[row].clone() for name, tensor in batch.items()}
                self.resident_keys.add(key)
