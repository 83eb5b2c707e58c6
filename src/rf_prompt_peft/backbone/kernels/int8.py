"""Dynamically quantized linear layers, on the oneDNN operators to which torch's compiler lowers int8 on x86."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MAX_WEIGHT = 127
MAX_ACTIVATION = 255
MIN_SCALE = 1e-30
_TYPICAL_FRAME_COUNT = 201
# oneDNN's stride, padding, dilation and group count.
_POINTWISE = [1, 1], [0, 0], [1, 1], 1
# oneDNN's output scale, zero point and dtype, and the name, arguments and algorithm of a fused activation.
_FLOAT_OUTPUT: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""


class Int8Linear(nn.Module):
    """A frozen linear layer with int8 weights per output channel, and uint8 inputs per frame.

    Each clip's mean frame is multiplied in float32, and only the deviations from it are quantized. This removes the
    constant outlier channels from the quantized range, and the weights' rounding error from the output's mean.
    Clips are processed separately, so an output is independent of the batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.float_weight = weight.detach()
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()
        quantized, self.scales = quantize_weight(self.float_weight)
        kernel, input_shape = quantized.to(torch.int8)[:, :, None, None], [1, weight.shape[1], 1, _TYPICAL_FRAME_COUNT]
        self.packed_weight = torch.ops.onednn.qconv_prepack(kernel, self.scales, 1.0, 0, *_POINTWISE, input_shape)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.row_sums = quantized.sum(dim=1) * self.scales

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (batch, ..., in_features) to (batch, ..., out_features)."""
        return _Int8LinearFunction.apply(inputs, self)

    @cached_property
    def transpose(self) -> "Int8Linear":
        """The backward pass's layer, which is quantized on first use."""
        return Int8Linear(self.float_weight.T, None)

    def multiply_batch(self, inputs: Tensor) -> Tensor:
        outputs = inputs.new_empty(*inputs.shape[:-1], len(self.bias))
        for clip, output in zip(inputs, outputs, strict=True):
            self._multiply_clip(clip.contiguous().view(-1, clip.shape[-1]), output.view(-1, len(self.bias)))
        return outputs

    def _multiply_clip(self, frames: Tensor, output: Tensor) -> None:
        # Several times as fast as `Tensor.mean` along this axis.
        mean = frames.new_full((len(frames),), 1 / len(frames)) @ frames
        frames = frames - mean
        minimum = frames.amin(dim=1, keepdim=True)
        scales = ((frames.amax(dim=1, keepdim=True) - minimum) / MAX_ACTIVATION).clamp_(min=MIN_SCALE)
        offsets = minimum / scales
        # The cast truncates, so 0.5 is added. Only the casts through int16 are vectorized.
        quantized = frames.mul_(1 / scales).add_(0.5 - offsets).short().byte()
        product = self.multiply_quantized(quantized)
        product.addcmul_(offsets, self.row_sums)
        torch.addcmul(torch.addmv(self.bias, self.float_weight, mean), product, scales, out=output)

    def multiply_quantized(self, frames: Tensor) -> Tensor:
        """Return the product of uint8 `frames` and the dequantized weight, in float32."""
        # A 1x1 convolution, because on AVX2 oneDNN's int8 matmul repacks the weight in each call.
        image, weight = frames[None, None].permute(0, 3, 1, 2), (self.packed_weight, self.scales, self.zero_points)
        return torch.ops.onednn.qconv_pointwise(image, 1.0, 0, *weight, None, *_POINTWISE, *_FLOAT_OUTPUT)[0, :, 0].T


class _Int8LinearFunction(torch.autograd.Function):
    """The straight-through estimator: the gradient is that of the unquantized layer, also computed in int8."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: Int8Linear) -> Tensor:
        context.linear = linear
        return linear.multiply_batch(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return context.linear.transpose.multiply_batch(gradient), None


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the integer values of `weight`, as floats, and the scale of each row.

    Without VNNI, the products of two adjacent columns are added in int16, with saturation. Bounding each pair's sum,
    to 128 after rounding, prevents that and costs less precision than 7-bit weights.
    """
    pair_sums = F.pad(weight[:, 1::2], (0, weight.shape[1] % 2)).add_(weight[:, ::2])
    bounds = torch.stack([weight.amax(dim=1), -weight.amin(dim=1), pair_sums.abs_().amax(dim=1)]).amax(dim=0)
    scales = (bounds / _MAX_WEIGHT).clamp_(min=MIN_SCALE)
    return (weight / scales[:, None]).round_().contiguous(), scales
