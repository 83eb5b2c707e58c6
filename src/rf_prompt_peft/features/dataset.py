"""Batches of clips: a key for a hit on the device, features for a hit on disk, and the window for a miss."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate

from rf_prompt_peft.audio import standardize_window
from rf_prompt_peft.data import Clip
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.examples import WindowReader, to_example
from rf_prompt_peft.features.keys import CacheKeys, compute_window_digest

# The sources of a clip's features, in the order in which `FeatureStore.prepare_batch` concatenates them.
_GROUPS = ("resident", "cached", "uncached")


@dataclass
class ClipDataset(Dataset):
    """Holds no model, so that data loader workers can prefetch. `FeatureStore.prepare_batch` encodes the misses."""

    clips: Sequence[Clip]
    keys: CacheKeys
    cache: FeatureCache
    # The keys of the entries on the device.
    resident_keys: Container[str]
    reader: WindowReader = field(default_factory=WindowReader)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> dict[str, Any]:
        example = to_example(self.clips[index])
        item = {"label": example.label, "weight": example.weight}
        if (key := self.keys.get_key(example)) in self.resident_keys:
            return item | {"resident": {"key": key}}
        if features := self.cache.read(key):
            return item | {"cached": {"key": key, "features": features}}
        samples = self.reader.read_samples(example)
        # The digest is recomputed, because the file may have changed since the run started.
        digest = compute_window_digest(window := standardize_window(samples))
        if example.copy_index:
            window = standardize_window(self.keys.augmentation.degrade_samples(samples, digest, example.copy_index))
        key = self.keys.get_key(replace(example, window_digest=digest))
        return item | {"uncached": {"key": key, "window": torch.from_numpy(window)}}


def collate_batch(items: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {"labels": torch.tensor([item["label"] for item in items])}
    if any(item["weight"] != 1 for item in items):
        batch["example_weights"] = torch.tensor([item["weight"] for item in items])
    for group in _GROUPS:
        if group_items := [item[group] for item in items if group in item]:
            batch[group] = default_collate(group_items)
    # Each clip's index in the concatenation of the groups.
    group_indices = [index for item in items for index, group in enumerate(_GROUPS) if group in item]
    batch["order"] = torch.tensor(group_indices).argsort(stable=True).argsort()
    return batch
