"""The default memory's features of a pool's clips, through the cache that `train` uses."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.data import Clip
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.examples import add_degraded_copies
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.methods import create_method
from rf_prompt_peft.training.arguments import DEFAULT_BACKBONE, ContinualArguments, TeachArguments
from rf_prompt_peft.training.learner import create_model
from rf_prompt_peft.training.recordings import expand_to_windows, index_recordings


def load_features(paths: Sequence[str], cache_dir: Path) -> Tensor:
    """Return int8 features of each clip's first speech window and its degraded copy, (copy, clip, layer, feature)."""
    indices, seed = index_recordings(paths, progress=False), ContinualArguments.seed
    augmentation = TeachArguments().get_augmentation(seed)
    windows = [expand_to_windows([Clip(path, path, 0)], indices)[0] for path in paths]
    digests = compute_audio_digests((path for path in paths if indices[path].skip_reason), progress=False)
    model = create_model(DEFAULT_BACKBONE, PromptSettings(), create_method("memory"), seed).eval()
    store = FeatureStore(model, digests, FeatureCache(cache_dir), "int8", augmentation=augmentation)
    store.reserve_cache_entries(examples := add_degraded_copies(windows, augmentation))
    features = torch.cat([batch["statistics"] for batch in store.batches(examples)])
    return features.unflatten(0, (-1, 2)).transpose(0, 1)
