"""The arithmetic of `Int8Linear` in standard ONNX operators. These modules can be exported, but not run by torch.

ONNX Runtime's `quantize_dynamic` has one activation scale per batch, so a score would depend on the other windows.
"""

import torch
from torch import Tensor, nn

from rf_prompt_peft.backbone.families import Encoder, get_family
from rf_prompt_peft.backbone.kernels.int8 import MAX_ACTIVATION, MIN_SCALE, quantize_weight

# A weight's rounding error is at most half a step, so this factor maps it to [-127, 127].
_RESIDUAL_FACTOR = 254


def quantize_layers(encoder: Encoder) -> None:
    """Replace the linear layers and pointwise convolutions in the encoder's layers, irreversibly."""
    # WavLM's attention reads its projections' weights and never calls their forward.
    excluded_suffixes = ("_proj",) if get_family(encoder.config).has_position_bias else ()
    for layer in encoder.layers:
        for path, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear) and ".lora_" not in path and not path.endswith(excluded_suffixes):
                layer.set_submodule(path, OnnxInt8Linear(module.weight, module.bias))
            elif isinstance(module, nn.Conv1d) and module.kernel_size == (1,) and module.groups == 1:
                layer.set_submodule(path, OnnxInt8PointwiseConv(module.weight[:, :, 0], module.bias))


class OnnxInt8Linear(nn.Module):
    """Multiplies each clip's mean frame in float32, and the deviations from it in int8 with one scale per frame."""

    weight: Tensor  # (in_features, out_features)
    residual: Tensor  # the rounding error of `weight`, with which the mean frame's weights have 16 bits
    scales: Tensor
    column_sums: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        quantized, scales = quantize_weight(weight.detach())
        residual = ((weight.detach() / scales[:, None] - quantized) * _RESIDUAL_FACTOR).round()
        self.register_buffer("weight", quantized.to(torch.int8).T.contiguous())
        self.register_buffer("residual", residual.to(torch.int8).T.contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("column_sums", quantized.sum(dim=1))
        self.register_buffer("bias", torch.zeros(len(weight)) if bias is None else bias.detach())

    def forward(self, frames: Tensor) -> Tensor:
        mean = frames.mean(dim=-2, keepdim=True)
        deviations = frames - mean
        minimum = deviations.amin(dim=-1, keepdim=True)
        steps = ((deviations.amax(dim=-1, keepdim=True) - minimum) / MAX_ACTIVATION).clamp(min=MIN_SCALE)
        quantized = ((deviations - minimum) / steps + 0.5).to(torch.uint8)
        shape = *frames.shape[:-1], self.weight.shape[1]
        product = torch.onnx.ops.symbolic("MatMulInteger", (quantized, self.weight), dtype=torch.int32, shape=shape)
        # ONNX Runtime folds these weights into one constant when it loads the file.
        mean_product = mean @ (self.weight.float() + self.residual.float() / _RESIDUAL_FACTOR)
        deviation_product = product.float() * steps + minimum * self.column_sums
        return deviation_product * self.scales + (mean_product * self.scales + self.bias)


class OnnxInt8PointwiseConv(OnnxInt8Linear):
    def forward(self, frames: Tensor) -> Tensor:
        return super().forward(frames.mT).mT
