"""Device-specific optimization of an adapted model."""

import torch
from transformers import PretrainedConfig

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.prompts.bank import PromptBank
from rf_prompt_peft.backbone.kernels.cpu import enable_per_clip_forward, swap_kernels
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.hardware import Precision, choose_precision

# In narrower layers, quantizing the activations costs most of the time that the int8 product saves.
_MIN_INT8_HIDDEN_SIZE = 512


def benefits_from_int8(backbone_config: PretrainedConfig) -> bool:
    return backbone_config.hidden_size >= _MIN_INT8_HIDDEN_SIZE


def resolve_precision(model: AdaptedModel, precision: Precision) -> torch.dtype:
    """Return the dtype that `speed_up` uses for `model` on its current device."""
    prefers_int8 = model.layer.head is None and benefits_from_int8(model.backbone.config)
    return choose_precision(precision, model.layer.device, prefers_int8)


def speed_up(model: AdaptedModel, precision: Precision = "auto") -> None:
    """Optimize an adapted model's frozen backbone for its current device, in place.

    The adapter trains, saves and loads as before. The backbone can no longer be moved, copied or saved. Call this
    after all adapters are added.

    Args:
        model: A float32 model with the AASIST head or a memory.
        precision: The dtype of matrix products. "auto" is bfloat16 where the hardware supports it natively.
            On other x86 CPUs it is int8 for a memory, and float32 for a model with a head.

    Raises:
        InvalidArgumentError: The model is already optimized, uses its own task head or is not in float32, or the
            device does not support `precision`.
    """
    layer = model.layer
    if layer.precision is not None:
        raise InvalidArgumentError("speed_up was already applied to this model. Reload it to change `precision`.")
    if not layer.has_detection_head or layer.dtype != torch.float32:
        raise InvalidArgumentError("speed_up requires a model with the AASIST head or a memory, loaded in float32.")
    layer.precision = resolve_precision(model, precision)
    swap_kernels(model.backbone, layer.precision)
    layer.rf_prompt_head.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for prompts in layer.rf_prompt_bank.values():
        if isinstance(prompts, PromptBank) and layer.device.type == "cpu":
            # The fusion's rounding depends on the batch size, and bfloat16 layers would amplify the difference.
            enable_per_clip_forward(prompts, output_batch_dim=1)
    model.train(model.training)
