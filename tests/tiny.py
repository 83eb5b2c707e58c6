"""Backbones and datasets that run the real code in seconds."""

import csv
from pathlib import Path

import numpy as np
import soundfile
import speech
import torch
from transformers import AutoConfig, AutoModel

_ENCODER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "initializer_range": 0.15,
    "vocab_size": 12,
    "classifier_proj_size": 8,
}
# 900 samples per frame, so that a window has 71 frames.
_WAVEFORM_CONFIG = {
    "conv_dim": (8, 8),
    "conv_kernel": (60, 30),
    "conv_stride": (30, 30),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
# 12 frames per window, for tests that train often: the cost of the AASIST head is proportional to the frame count.
LOW_FRAME_RATE = {"conv_stride": (60, 90)}
_STABLE_LAYER_NORM = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
FAMILIES = {
    "wav2vec2": ("wav2vec2", _WAVEFORM_CONFIG),
    "xls-r": ("wav2vec2", _WAVEFORM_CONFIG | _STABLE_LAYER_NORM),
    "hubert": ("hubert", _WAVEFORM_CONFIG),
    "wavlm": ("wavlm", _WAVEFORM_CONFIG),
    "wavlm-large": ("wavlm", _WAVEFORM_CONFIG | _STABLE_LAYER_NORM),
    "w2v-bert": ("wav2vec2-bert", {"conv_depthwise_kernel_size": 5}),
    "conformer": ("wav2vec2-conformer", _WAVEFORM_CONFIG | {"conv_depthwise_kernel_size": 5}),
    "conformer-rotary": (
        "wav2vec2-conformer",
        _WAVEFORM_CONFIG | {"conv_depthwise_kernel_size": 5, "position_embeddings_type": "rotary"},
    ),
    "data2vec": ("data2vec-audio", _WAVEFORM_CONFIG | {"conv_pos_kernel_size": 5}),
    "unispeech": ("unispeech", _WAVEFORM_CONFIG),
    "unispeech-sat": ("unispeech-sat", _WAVEFORM_CONFIG | _STABLE_LAYER_NORM),
}


def create_backbone(family="xls-r", auto_class=AutoModel, seed=0, **overrides):
    model_type, settings = FAMILIES[family]
    torch.manual_seed(seed)
    model = auto_class.from_config(AutoConfig.for_model(model_type, **(_ENCODER_CONFIG | settings | overrides)))
    # Newly initialized LayerNorms are identical, which would hide the use of a wrong one.
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm) and module.elementwise_affine:
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    return model.eval()


def create_inputs(family="xls-r", batch=3, seed=1):
    """Return random model inputs of 12 frames."""
    shape = (batch, 12, 160) if family == "w2v-bert" else (batch, 10_900)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def write_clip(path, label, seed, pitch=440):
    """Write one second of noise, plus a sine tone of `pitch` Hz if the clip is fake."""
    noise = np.random.default_rng(seed).normal(size=16_000)
    soundfile.write(path, 0.1 * (noise + 2 * label * np.sin(2 * np.pi * pitch * np.arange(16_000) / 16_000)), 16_000)


def write_dataset(directory, tasks=2, sizes=(8, 4, 5)):
    """Write a directory of task directories, with `sizes` train, dev and eval clips in each."""
    for task in range(tasks):
        task_directory = directory / f"t{task + 1}"
        task_directory.mkdir(parents=True)
        for split_index, (split, size) in enumerate(zip(("train", "dev", "eval"), sizes, strict=True)):
            rows = [(f"t{task + 1}-{split}-{i}", f"{split}-{i}.wav", i % 2) for i in range(size)]
            for index, (_, name, label) in enumerate(rows):
                write_clip(task_directory / name, label, seed=(task, split_index, index), pitch=440 * (task + 1))
            with (task_directory / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("utt_id", "audio_path", "label"), *rows])
    return directory


def write_recordings(directory, seed=0, count=12, seconds=1.0, pitch=4000):
    """Write `count` speech recordings to each of real/ and fake/, and return the options of `learn` that name them.

    A memory on the default backbone separates the default `pitch` with a d' above 10. With `LOW_FRAME_RATE` it errs.
    """
    for label, class_name in enumerate(("real", "fake")):
        Path(directory, class_name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            path = Path(directory, class_name, f"{index}.wav")
            speech.write_speech_clip(path, label, (seed, label, index), seconds, pitch)
    return ["--real", str(Path(directory, "real")), "--fake", str(Path(directory, "fake"))]


def build_learn_command(name, output_dir, *options):
    """`options` may override two defaults: degraded copies are slow, and a tiny detector contradicts by chance."""
    return [
        *("learn", "--name", name, "--output_dir", str(output_dir), "--num_train_epochs", "1", "--use_cpu"),
        *("--allow_contradiction", "true", "--augmentation_copies", "0"),
        *("--precision", "float32", "--disable_tqdm", "true", *map(str, options)),
    ]


def build_train_command(dataset, backbone_directory, output_dir, *options):
    return [
        *("train", "--dataset", str(dataset), "--model_name_or_path", str(backbone_directory)),
        *("--output_dir", str(output_dir), "--num_train_epochs", "2", "--per_device_train_batch_size", "4"),
        *("--learning_rate", "1e-3", "--precision", "float32", "--use_cpu", *map(str, options)),
    ]
