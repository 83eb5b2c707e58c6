"""Digests of everything that a cache entry depends on, so that no entry is ever stale."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
import transformers
import xxhash
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.audio import WINDOW_SAMPLES, read_audio, standardize_window
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.audio.windows import is_short_or_silent
from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError, RFPromptError
from rf_prompt_peft.features.examples import to_example
from rf_prompt_peft.utils.distributed import get_local_shard

T = TypeVar("T")

# Increment this whenever a code change alters the output of `encode_frozen`.
_FEATURES_VERSION = 2
# The thread pool keeps all pending jobs in memory, at 2 kB each.
_MAX_FILES_PER_JOB = 16
_IGNORED_CONFIG_KEYS = {"_name_or_path", "num_hidden_layers", "use_cache"}


class CacheKeys:
    """Names each example's cache entry after the model, the window's samples and, for a copy, the augmentation."""

    def __init__(self, model_digest: str, audio_digests: dict[str, str], augmentation: Augmentation) -> None:
        self.model_digest, self.audio_digests, self.augmentation = model_digest, audio_digests, augmentation
        self._augmentation_digest = augmentation.compute_digest() if augmentation.copy_count else ""

    def get_window_digest(self, clip: Clip) -> str:
        return to_example(clip).window_digest or self.audio_digests[clip.path]

    def get_key(self, clip: Clip) -> str:
        key, copy_index = f"{self.model_digest}-{self.get_window_digest(clip)}", to_example(clip).copy_index
        return f"{key}-{self._augmentation_digest}-{copy_index}" if copy_index else key


def compute_model_digest(model: AdaptedModel, precision: torch.dtype) -> str:
    """Hash only the weights and settings of the frozen part, so that different prompt settings share entries."""
    layer, config = model.layer, model.layer.config
    if layer.precision is not None:
        raise InvalidArgumentError("speed_up has already repacked this model's weights. Pass the model as loaded.")
    is_stem_only = layer.prompts is not None and layer.prompts.caches_stem and not config.memory
    num_layers = 0 if is_stem_only else config.num_layers
    settings = {
        key: value for key, value in model.backbone.config.to_dict().items() if key not in _IGNORED_CONFIG_KEYS
    }
    computation = [num_layers, precision, layer.device.type]
    if num_layers:
        computation += [config.prompts, config.head, config.final_layer_norm, config.memory_width]
        computation += [config.memory_statistics, config.memory_first_layer] * config.memory
    versions = [_FEATURES_VERSION, torch.__version__, transformers.__version__]
    digest = xxhash.xxh3_64(json.dumps([settings, computation, versions], sort_keys=True, default=str).encode())
    for name, tensor in model.backbone.state_dict().items():
        _, in_layers, suffix = name.partition("encoder.base_layer.layers.")
        is_unused = int(suffix.split(".")[0]) >= (num_layers or 0) if in_layers else name == "masked_spec_embed"
        if not is_unused and "rf_prompt_" not in name:
            digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def compute_window_digest(window: np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(window.data)


def compute_audio_digests(paths: Iterable[str], progress: bool = True) -> dict[str, str]:
    return check_first_windows(paths, progress)[0]


def check_first_windows(paths: Iterable[str], progress: bool) -> tuple[dict[str, str], list[str]]:
    """Return the digest of each file's first window, and the files whose first window is too short or silent."""
    checks = map_audio_files(_check_first_window, paths, "Checking audio", progress)
    digests = {path: digest for path, (digest, _) in checks.items()}
    return digests, [path for path, (_, is_silent) in checks.items() if is_silent]


def map_audio_files(
    function: Callable[[str], T], paths: Iterable[str], description: str = "", progress: bool = False
) -> dict[str, T]:
    """Apply `function` to each distinct path, sharded over threads and ranks. One `DatasetError` lists all errors."""

    def process_file(path: str) -> T | RFPromptError:
        try:
            return function(path)
        except RFPromptError as error:
            # Without its traceback, which would keep the decoder's buffers alive.
            return DatasetError(str(error))

    distinct_paths = list(dict.fromkeys(paths))
    shard, thread_count = get_local_shard(distinct_paths), torch.get_num_threads()
    job_size = min(_MAX_FILES_PER_JOB, len(shard) // thread_count or 1)
    with ThreadPoolExecutor(thread_count) as pool:
        jobs = (shard[start : start + job_size] for start in range(0, len(shard), job_size))
        pending = chain.from_iterable(pool.map(lambda job: list(map(process_file, job)), jobs))
        results = gather_object(list(tqdm(pending, description, len(shard), leave=False, disable=not progress)))
    if errors := [str(result) for result in results if isinstance(result, RFPromptError)]:
        raise DatasetError("\n  ".join([f"{len(errors)} of {len(results)} audio files cannot be used:", *errors]))
    return dict(zip(distinct_paths, results, strict=True))


def _check_first_window(path: str) -> tuple[str, bool]:
    samples = read_audio(path, WINDOW_SAMPLES)
    return compute_window_digest(standardize_window(samples)), is_short_or_silent(samples)
