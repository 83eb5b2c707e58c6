"""Measure a new adapter's prompts against the frames in each layer, with and without `normalize_prompts`."""

import argparse
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.audio import read_window
from rf_prompt_peft.backbone.front_end import model_inputs
from rf_prompt_peft.data import Clip, load_tasks
from rf_prompt_peft.methods import RFPrompt
from rf_prompt_peft.training.learner import create_model

SEED = 2026


@torch.no_grad()
def measure_attention(attention: Any, frames: Tensor, prompts: Tensor) -> dict[str, float]:
    """Return the mean norms of the attention's inputs and keys, and the mean attention mass on the prompts."""
    prompt_keys, frame_keys = attention.k_proj(prompts), attention.k_proj(frames)
    queries, keys = (
        tensor.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
        for tensor in (attention.q_proj(frames), torch.cat([prompt_keys, frame_keys], dim=1))
    )
    weights = (queries @ keys.mT * attention.scaling).softmax(dim=3)
    tensors = {"prompt": prompts, "frame": frames, "prompt key": prompt_keys, "frame key": frame_keys}
    norms = {f"{name} norm": tensor.norm(dim=2).mean().item() for name, tensor in tensors.items()}
    return norms | {"attention mass": weights[..., : prompts.shape[1]].sum(dim=3).mean().item()}


def measure_layers(backbone: str, settings: PromptSettings, clips: list[Clip]) -> list[dict[str, float]]:
    """Return the measurements of each layer in one training step on `clips`."""
    model, rows = create_model(backbone, settings, RFPrompt(), SEED), []
    for layer in model.layer.base_layer.layers:
        layer.attention.register_forward_pre_hook(
            lambda attention, args, kwargs: rows.append(measure_attention(attention, args[0], kwargs["prompt"])),
            with_kwargs=True,
        )
    inputs = model_inputs(model.config, [read_window(clip.path) for clip in clips])
    loss = model(inputs, labels=torch.tensor([clip.label for clip in clips])).loss
    gradient_norms = torch.autograd.grad(loss, model.bank.real)[0].norm(dim=2).mean(dim=1).tolist()
    return [row | {"gradient norm": norm} for row, norm in zip(rows, gradient_norms, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--backbone", default="facebook/wav2vec2-base-960h", help="a wav2vec2 or HuBERT model")
    parser.add_argument("--num_layers", type=int, default=4)
    parser.add_argument("--clip_count", type=int, default=8)
    args = parser.parse_args()

    training_clips = [clip for task in load_tasks(args.dataset) for clip in task.train]
    indices = np.random.default_rng(SEED).choice(len(training_clips), args.clip_count, replace=False)
    rows = []
    for is_normalized in (False, True):
        settings = PromptSettings(num_layers=args.num_layers, normalize_prompts=is_normalized)
        layers = measure_layers(args.backbone, settings, [training_clips[index] for index in indices])
        rows += [{"normalized": is_normalized, "layer": number} | row for number, row in enumerate(layers, 1)]
    print(tabulate(rows, "keys", "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
