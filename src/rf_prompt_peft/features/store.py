"""The model's inputs for any clips, from the cache or from the frozen part."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from rf_prompt_peft.adapter.forward import encode_windows
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.speed import resolve_precision, speed_up
from rf_prompt_peft.audio import WINDOW_SAMPLES
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.dataset import ClipDataset, collate_batch
from rf_prompt_peft.features.device_cache import DeviceCache, measure_cache_capacity
from rf_prompt_peft.features.examples import group_by_recording, to_example
from rf_prompt_peft.features.keys import CacheKeys, compute_model_digest
from rf_prompt_peft.utils.devices import get_encoding_batch_size
from rf_prompt_peft.utils.distributed import get_local_shard, synchronize_errors
from rf_prompt_peft.utils.hardware import Precision

_HEADER_BYTES = 512
# Without the cache, the time to decode a shuffled recording is quadratic in its window count.
_MAX_UNCACHED_WINDOWS = 30


class FeatureStore:
    """Provides the outputs of a model's frozen part, and runs that part only on a cache miss.

    `model` must be as loaded, and on its device. The store hashes its weights and then applies `speed_up`.
    """

    def __init__(
        self,
        model: AdaptedModel,
        audio_digests: dict[str, str],
        cache: FeatureCache,
        precision: Precision,
        *,
        batch_size: int = 8,
        workers: int = 0,
        progress: bool = False,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.batch_size, self.workers, self.progress = batch_size, workers, progress
        self.model, self.cache = model, cache
        model_digest = compute_model_digest(model, resolve_precision(model, precision))
        self.keys = CacheKeys(model_digest, audio_digests, augmentation or Augmentation())
        speed_up(model, precision)
        self.device_cache = DeviceCache(min(cache.max_bytes, measure_cache_capacity(model.layer.device)))
        sample = self._encode_windows(torch.zeros(1, WINDOW_SAMPLES))
        self.entry_bytes = _HEADER_BYTES + sum(tensor.nbytes for tensor in sample.values())

    def create_dataset(self, clips: Sequence[Clip]) -> ClipDataset:
        return ClipDataset(clips, self.keys, self.cache, self.device_cache.resident_keys)

    def reserve_cache_entries(self, clips: Sequence[Clip]) -> None:
        """Reserve entries for the next `clips`, ordered by decreasing use. No other clips are cached."""
        keys = [self.keys.get_key(clip) for clip in clips]
        for cache in (self.cache, self.device_cache):
            cache.reserve_entries(keys, self.entry_bytes)

    def load_onto_device(self, clips: Sequence[Clip]) -> bool:
        """Load the features of `clips` onto the device if all are reserved there, and return whether they are."""
        if not self.device_cache.reserved_keys.issuperset(map(self.keys.get_key, clips)):
            return False
        deque(self.batches(group_by_recording(self._select_nonresident(clips))), maxlen=0)
        return True

    def prefill_cache(self, clips: Sequence[Clip]) -> None:
        """Encode the windows of long recordings in order. Shuffled, each would decode its recording from the start."""
        long_paths = {clip.path for clip in clips if to_example(clip).window_index}
        examples = [clip for clip in group_by_recording(clips) if clip.path in long_paths]
        with synchronize_errors():
            shard = get_local_shard(examples)
            deque(self.batches(shard) if self.cache.max_bytes else (), maxlen=0)
            for clip in shard:
                is_late = (to_example(clip).window_index or 0) >= _MAX_UNCACHED_WINDOWS
                if is_late and not self.cache.read(self.keys.get_key(clip)):
                    raise OutputError(
                        f"Training on a recording as long as {clip.path} needs its features in the cache, "
                        f"{self.cache.directory}. Raise `cache_max_gb`, free disk space, or split the recording."
                    )

    def batches(
        self, clips: Sequence[Clip], label: str = "Encoding", size: int | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """Iterate over the model's inputs for all of `clips`, in order, without sharding.

        Args:
            clips: Clips whose audio digests the store has.
            label: The description of the progress bar.
            size: The batch size. The default is the store's.

        Returns:
            The model's keyword arguments for each batch, with `labels`.
        """
        size = size or self.batch_size
        # Starting a worker takes longer than loading one batch.
        worker_count = min(self.workers, len(self._select_nonresident(clips)) // size)
        # With its own generator, the loader does not advance the global random state.
        loader = DataLoader(
            self.create_dataset(clips),
            size,
            num_workers=worker_count,
            collate_fn=collate_batch,
            pin_memory=self.model.layer.device.type == "cuda",
            generator=torch.Generator(),
        )
        return map(self.prepare_batch, tqdm(loader, label, leave=False, unit="batch", disable=not self.progress))

    def prepare_batch(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Convert a collated batch to the model's arguments: the outputs of `encode_frozen`, `labels` and weights."""
        device = self.model.layer.device
        groups = [self.device_cache.read_batch(batch["resident"]["key"])] if "resident" in batch else []
        if cached := batch.get("cached"):
            groups.append({name: value.to(device, non_blocking=True) for name, value in cached["features"].items()})
            self.device_cache.write_batch(cached["key"], groups[-1])
        if uncached := batch.get("uncached"):
            groups.append(self._encode_windows(uncached["window"]))
            for cache in (self.device_cache, self.cache):
                cache.write_batch(uncached["key"], groups[-1])
        features = groups[0]
        if len(groups) > 1:
            features = _concatenate_features(groups, batch["order"].to(device, non_blocking=True))
        targets = {name: batch[name] for name in ("labels", "example_weights") if name in batch}
        return features | {name: value.to(device, non_blocking=True) for name, value in targets.items()}

    def _select_nonresident(self, clips: Sequence[Clip]) -> list[Clip]:
        return [clip for clip in clips if self.keys.get_key(clip) not in self.device_cache.resident_keys]

    @torch.no_grad()
    def _encode_windows(self, windows: Tensor) -> dict[str, Tensor]:
        chunks = windows.split(get_encoding_batch_size(self.model.layer.device))
        return _concatenate_features([encode_windows(self.model.backbone, chunk) for chunk in chunks])


def _concatenate_features(batches: list[dict[str, Tensor]], order: Tensor | slice = slice(None)) -> dict[str, Tensor]:
    return {name: torch.cat([batch[name] for batch in batches])[order] for name in batches[0]}
