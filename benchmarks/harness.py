"""The benchmarks' shared datasets, backbones and timing functions."""

import contextlib
import csv
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers

from rf_prompt_cli import main
from rf_prompt_peft.audio import SAMPLE_RATE, read_audio
from rf_prompt_peft.demo import CORPUS_DIRECTORY

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKBONES = {"xls-r": None, "w2v-bert": "facebook/w2v-bert-2.0", "base": "facebook/wav2vec2-base-960h"}
_LARGE_SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
_CONFIGS = {
    "xls-r": partial(
        transformers.Wav2Vec2Config,
        **_LARGE_SHAPE,
        do_stable_layer_norm=True,
        feat_extract_norm="layer",
        conv_bias=True,
    ),
    "w2v-bert": transformers.Wav2Vec2BertConfig,
    "base": transformers.Wav2Vec2Config,
}


def get_backbone_path(name: str, temporary_directory: Path) -> str:
    """Return a Hub id or a directory. XLS-R 300M is created with random weights, which needs no download."""
    return BACKBONES[name] or write_random_backbone(name, temporary_directory)


def write_random_backbone(name: str, temporary_directory: Path, layer_count: int | None = None) -> str:
    """Save a model of the backbone's shape with random weights, and return its directory."""
    config = _CONFIGS[name]()
    config.num_hidden_layers = layer_count or config.num_hidden_layers
    directory = temporary_directory / f"{name}-{config.num_hidden_layers}"
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    return str(directory)


def write_task(dataset: Path, clip_count: int) -> Path:
    """Write one task of FLAC speech, with `clip_count` distinct clips in both train and dev, the paper's ratio."""
    directory = dataset / "task"
    directory.mkdir(parents=True)
    sources, rng = sorted(CORPUS_DIRECTORY.glob("audio/*")), np.random.default_rng(0)
    for split, size in (("train", clip_count), ("dev", clip_count), ("eval", 2)):
        rows = [(f"{split}-{index}", f"{split}-{index}.flac", index % 2) for index in range(size)]
        for _, name, _ in rows:
            speech = np.concatenate([read_audio(path) for path in rng.choice(sources, 2)])
            soundfile.write(directory / name, speech, SAMPLE_RATE)
        with (directory / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("utt_id", "audio_path", "label"), *rows])
    return dataset


def run_training(dataset: Path, backbone: str, output_dir: Path, *options: object) -> list[float]:
    """Run `rf-prompt train` on an empty cache. Return each epoch's seconds, including its dev pass and checkpoint."""
    timestamps = []

    class EpochTimer(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timestamps.append(get_time())

        on_save = on_epoch_begin

    transformers.trainer.DEFAULT_CALLBACKS.append(EpochTimer)
    paths = "--dataset", dataset, "--model_name_or_path", backbone, "--output_dir", output_dir
    with contextlib.redirect_stdout(sys.stderr):
        status = main(["train", *map(str, (*paths, "--cache_dir", output_dir / "cache", *options))])
    if status:
        raise SystemExit(status)
    return [end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)]


def get_time() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object]) -> float:
    start = get_time()
    function()
    return get_time() - start


def run_in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return the function's result from a new process, and that process's peak memory in GB."""
    # Forked from a small server, because Linux would count this process's peak towards a spawned child's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call_and_measure_memory, function, *arguments).result()


def _call_and_measure_memory(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    if DEVICE.type == "cuda":
        return result, torch.cuda.max_memory_allocated() / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def describe_machine() -> str:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else cpu}, torch {torch.__version__}"
