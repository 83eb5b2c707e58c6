"""The encoder's forward pass in three stages: the stem, which is cached, the prompted layers, and the final LayerNorm.

Prompts are passed as arguments and never stored on a module, which keeps threads and activation checkpointing correct.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.masking_utils import create_bidirectional_mask

from rf_prompt_peft.backbone.families import Encoder, get_family, has_stable_layer_norm
from rf_prompt_peft.backbone.prefix import Prefix, attend_with_prefix


def run_stem(encoder: Encoder, hidden: Tensor, mask: Tensor | None) -> Tensor:
    """Run the modules between the feature projection and the first layer."""
    if mask is not None:
        hidden = hidden.masked_fill(~mask.bool()[..., None], 0)
    if get_family(encoder.config).is_conformer:
        return hidden
    hidden = hidden + encoder.pos_conv_embed(hidden)
    return hidden if has_stable_layer_norm(encoder.config) else encoder.layer_norm(hidden)


def run_layers(encoder: Encoder, hidden: Tensor, mask: Tensor | None, num_layers: int, **prompting: Any) -> Tensor:
    """Return the last item of `iterate_layer_outputs`, without keeping the others in memory."""
    return deque(iterate_layer_outputs(encoder, hidden, mask, num_layers, **prompting), maxlen=1).pop()


def iterate_layer_outputs(
    encoder: Encoder,
    hidden: Tensor,
    mask: Tensor | None,
    num_layers: int,
    prompts: Tensor | None = None,
    prefixes: Sequence[Prefix] = (),
) -> Iterator[Tensor]:
    """Yield the output frames of each of the first `num_layers` layers (Eq. 1), without the prompt tokens.

    `prompts` is (layer, batch, token, hidden). Alternatively, the first `len(prefixes)` layers each take a prefix.
    """
    family = get_family(encoder.config)
    token_count = 0 if prompts is None else prompts.shape[2]
    # Only the shape, dtype and device of the prompted sequence are read.
    prompted = hidden.new_empty(()).expand(hidden.shape[0], token_count + hidden.shape[1], hidden.shape[2])
    kwargs: dict[str, Any] = {}
    mask = frame_mask = extend_mask(mask, prompted.shape[1])
    if mask is not None:
        if family.uses_filter_banks:
            kwargs["conv_attention_mask"] = mask
        if not family.has_position_bias:
            queries = hidden if family.has_plain_attention else prompted
            mask = create_bidirectional_mask(encoder.config, queries, mask, encoder_hidden_states=prompted)
    if family.is_conformer and encoder.embed_positions is not None:
        kwargs["relative_position_embeddings"] = encoder.embed_positions(prompted)

    normalize_prompt = family.has_plain_attention and has_stable_layer_norm(encoder.config)
    layer_prompts = [None] * num_layers if prompts is None else prompts.to(hidden.dtype).unbind()[:num_layers]
    for index, (layer, prompt) in enumerate(zip(encoder.layers, layer_prompts, strict=False)):
        if prompt is not None:
            kwargs["prompt"] = layer.layer_norm(prompt) if normalize_prompt else prompt
        prefix_kwargs = {"prefix": prefixes[index], "frame_mask": frame_mask} if index < len(prefixes) else {}
        output = layer(hidden, attention_mask=mask, **kwargs, **prefix_kwargs)
        if family.has_position_bias:
            output, kwargs["position_bias"] = output
        yield (hidden := output)


def normalize_post_norm_prompts(encoder: Encoder, prompts: Tensor) -> Tensor:
    """Apply to each layer's `prompts`, (layer, ...), the LayerNorm whose output is that layer's input.

    Pre-norm Transformers and Conformers normalize inside the layer, so for them `prompts` is returned unchanged.
    """
    if get_family(encoder.config).is_conformer or has_stable_layer_norm(encoder.config):
        return prompts
    norms = [encoder.layer_norm, *(layer.final_layer_norm for layer in encoder.layers)]
    return torch.stack([norm(prompt.to(norm.weight.dtype)) for norm, prompt in zip(norms, prompts, strict=False)])


def run_final_layer_norm(encoder: Encoder, hidden: Tensor) -> Tensor:
    """Apply the LayerNorm after the last layer, if the encoder has one."""
    family = get_family(encoder.config)
    has_final_norm = not family.uses_filter_banks if family.is_conformer else has_stable_layer_norm(encoder.config)
    return encoder.layer_norm(hidden) if has_final_norm else hidden


def extend_mask(mask: Tensor | None, length: int) -> Tensor | None:
    """Left-pad a frame mask to `length`, for tokens that are prepended to the frames."""
    return None if mask is None else F.pad(mask.bool(), (length - mask.shape[1], 0), value=True)


def average_frames(frames: Tensor, mask: Tensor | None) -> Tensor:
    """Return the masked mean of (batch, frame, ...) as (batch, ...), in float32."""
    if mask is None:
        return frames.float().mean(dim=1)
    weights = (mask / mask.sum(dim=1, keepdim=True)).view(*mask.shape, *[1] * (frames.ndim - 2))
    return (frames.float() * weights).sum(dim=1)


def repeat_over_padding(frames: Tensor, mask: Tensor | None) -> Tensor:
    """Tile each clip's frames over its padding, for modules without a mask. The paper tiles short audio likewise."""
    if mask is None:
        return frames
    positions = torch.arange(frames.shape[1], device=frames.device) % mask.sum(dim=1, keepdim=True)
    return frames.take_along_dim(positions[..., None], dim=1)


def enable_prompts(encoder: Encoder) -> None:
    """Add a `prompt` argument to each layer's forward.

    The forwards are replaced on the instances, because `output_hidden_states` hooks the layer's class and would
    include the prompt tokens under a wrapper module. They are partials, which `deepcopy` binds to the copy.
    """
    forward = _attend_to_prompt if get_family(encoder.config).has_plain_attention else _prepend_prompt
    for module in _get_prompted_modules(encoder):
        module.forward = partial(forward, module)


def disable_prompts(encoder: Encoder) -> None:
    """Undo `enable_prompts`."""
    for module in _get_prompted_modules(encoder):
        del module.forward


def compile_layers(encoder: Encoder, **options: Any) -> None:
    """Compile each layer of an encoder with prompts enabled. `options` are those of `torch.compile`."""
    for layer in encoder.layers:
        if get_family(encoder.config).has_plain_attention:
            # The compiler guards on a partial's identity, so it would recompile for each layer, up to its limit of 8.
            layer.attention.forward = MethodType(_attend_to_prompt, layer.attention)
        layer.compile(**options)


def _get_prompted_modules(encoder: Encoder) -> list[nn.Module]:
    return [layer.attention if get_family(encoder.config).has_plain_attention else layer for layer in encoder.layers]


def _attend_to_prompt(attention: nn.Module, hidden: Tensor, prompt: Tensor | None = None, **kwargs: Any) -> Any:
    if (prompt is not None or "prefix" in kwargs) and torch.is_autocast_enabled(hidden.device.type):
        # One cast here replaces one in each of the three projections.
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    if "prefix" in kwargs:
        return attend_with_prefix(attention, hidden, kwargs["prefix"], kwargs["frame_mask"]), None
    if prompt is not None:
        kwargs["key_value_states"] = torch.cat([prompt.to(hidden.dtype), hidden], dim=1)
    return type(attention).forward(attention, hidden, **kwargs)


def _prepend_prompt(layer: nn.Module, hidden: Tensor, prompt: Tensor | None = None, **kwargs: Any) -> Any:
    if prompt is None:
        return type(layer).forward(layer, hidden, **kwargs)
    output = type(layer).forward(layer, torch.cat([prompt, hidden], dim=1), **kwargs)
    token_count = prompt.shape[1]
    return (output[0][:, token_count:], *output[1:]) if isinstance(output, tuple) else output[:, token_count:]
