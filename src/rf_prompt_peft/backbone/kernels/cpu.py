"""Faster replacements for a frozen backbone's linear layers and convolutions."""

from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rf_prompt_peft.backbone.families import Backbone, get_family
from rf_prompt_peft.backbone.kernels.attention import enable_matmul_attention
from rf_prompt_peft.backbone.kernels.int8 import Int8Linear
from rf_prompt_peft.utils.hardware import get_float_dtype


def swap_kernels(backbone: Backbone, dtype: torch.dtype) -> None:
    """Convert every weight matrix to `dtype` and to the device's layout, irreversibly. Norms stay in float32."""
    family, is_cpu = get_family(backbone.config), backbone.device.type == "cpu"
    use_onednn = is_cpu and torch.backends.mkldnn.is_available()
    use_onednn = use_onednn and (dtype != torch.bfloat16 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    float_dtype = get_float_dtype(dtype)
    # Listed by name, so that each old weight is freed as soon as it is replaced.
    for path in [path for path, _ in backbone.named_modules() if "rf_prompt_" not in path and ".lora_" not in path]:
        module = backbone.get_submodule(path) if ".parametrizations" not in path else None
        # WavLM's attention reads its projections' weights and never calls their forward.
        is_packable = use_onednn and not (family.has_position_bias and path.endswith("_proj"))
        # The front end, which also computes the routing query, is not quantized.
        module_dtype = dtype if path.startswith("encoder.") else float_dtype
        if isinstance(module, nn.Conv1d) and module.in_channels == 1:
            backbone.set_submodule(path, WaveformConv1d(module, float_dtype))
        elif isinstance(module, nn.Linear) and is_packable:
            backbone.set_submodule(path, _create_linear(module.weight, module.bias, module_dtype))
        elif isinstance(module, nn.Conv1d) and use_onednn:
            backbone.set_submodule(path, ChannelsLastConv1d(module, module_dtype))
        elif isinstance(module, nn.GroupNorm) and use_onednn:
            backbone.set_submodule(path, ChannelsLastGroupNorm(module))
        elif isinstance(module, nn.Linear | nn.Conv1d):
            module.to(float_dtype)
    if use_onednn and not family.has_position_bias and (dtype == torch.bfloat16 or family.uses_filter_banks):
        enable_matmul_attention(backbone)
    if is_cpu and not family.uses_filter_banks:
        # One clip's activations fit the CPU's cache, and are small enough for the allocator to reuse.
        enable_per_clip_forward(backbone.feature_extractor)


def enable_per_clip_forward(module: nn.Module, output_batch_dim: int = 0) -> None:
    """In eval mode, run `module` on one clip at a time, so that its rounding is independent of the batch."""
    module.forward = partial(_forward_per_clip, module, output_batch_dim)


def _forward_per_clip(module: nn.Module, output_batch_dim: int, inputs: Tensor) -> Tensor:
    chunks = [inputs] if module.training else inputs.split(1)
    return torch.cat([type(module).forward(module, chunk) for chunk in chunks], dim=output_batch_dim)


def _create_linear(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> nn.Module:
    return Int8Linear(weight, bias) if dtype == torch.int8 else PackedLinear(weight, bias, dtype)


class PackedLinear(nn.Module):
    """A frozen linear layer with its weight prepacked in oneDNN's layout, which torch would recompute per call."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.packed_weight = _pack_weight(weight.detach().to(dtype))
        self.bias = None if bias is None else bias.detach().to(dtype, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        return _PackedLinearFunction.apply(inputs.to(self.dtype), self)

    @cached_property
    def packed_transpose(self) -> Tensor:
        """The transposed weight, packed on first use because only the backward pass needs it."""
        return _pack_weight(self.packed_weight.to_dense().T)


class _PackedLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: PackedLinear) -> Tensor:
        context.linear = linear
        return _run_packed_linear(inputs, linear.packed_weight, linear.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _run_packed_linear(gradient, context.linear.packed_transpose, None), None


def _pack_weight(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)


def _run_packed_linear(inputs: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, packed_weight, bias, "none", [], "")


class ChannelsLastConv1d(nn.Module):
    """A frozen convolution with channels-last output, the layout in which the following norm is fastest."""

    def __init__(self, conv: nn.Conv1d, dtype: torch.dtype) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = conv.kernel_size, conv.stride, conv.padding
        self.groups, self.dtype = conv.groups, get_float_dtype(dtype)
        self.linear = None
        if conv.groups == 1 and conv.padding == (0,):
            self.linear = _create_linear(conv.weight.mT.flatten(1), conv.bias, dtype)
        else:
            self.weight = conv.weight.detach()[:, :, None].to(self.dtype, memory_format=torch.channels_last)
            self.bias = None if conv.bias is None else conv.bias.detach().to(self.dtype, copy=True)

    def forward(self, signal: Tensor) -> Tensor:
        frames = signal.mT.to(self.dtype).contiguous()
        if self.linear is not None:
            return self.linear(frames.unfold(1, self.kernel_size[0], self.stride[0]).mT.flatten(2)).mT
        image = _view_as_image(frames)
        return F.conv2d(image, self.weight, self.bias, (1, *self.stride), (0, *self.padding), 1, self.groups)[:, :, 0]


class WaveformConv1d(nn.Module):
    """The first convolution, kept in float32: quantization noise in the waveform would mask its low-energy bands."""

    def __init__(self, conv: nn.Conv1d, dtype: torch.dtype) -> None:
        super().__init__()
        self.conv, self.dtype = conv, dtype

    def forward(self, waveform: Tensor) -> Tensor:
        frames = waveform[:, 0].unfold(1, self.conv.kernel_size[0], self.conv.stride[0])
        with torch.autocast(waveform.device.type, enabled=False):
            return F.linear(frames.contiguous(), self.conv.weight[:, 0], self.conv.bias).to(self.dtype).mT


class ChannelsLastGroupNorm(nn.Module):
    """A GroupNorm on a 4-D view, because torch preserves the channels-last layout only for 4-D tensors."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, signal: Tensor) -> Tensor:
        return self.norm(_view_as_image(signal.mT))[:, :, 0]


def _view_as_image(frames: Tensor) -> Tensor:
    """View (batch, frame, channel) as (batch, channel, 1, frame)."""
    return frames[:, None].permute(0, 3, 1, 2)
