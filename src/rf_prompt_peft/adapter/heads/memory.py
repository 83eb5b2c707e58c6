"""The head that applies a solved closed-form memory."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

MAX_FEATURE_COUNT = 2048


class MemoryHead(nn.Module):
    """A linear score on each layer's pooled statistics. It has no trainable parameters."""

    center: Tensor
    weight: Tensor
    bias: Tensor
    head_weight: Tensor  # the weight of the AASIST head's logits, if the adapter has that head
    generator_weight: Tensor | None  # (generator, layer, feature)
    generator_bias: Tensor | None

    def __init__(self, num_layers: int, feature_count: int, generator_count: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(num_layers, feature_count))
        self.register_buffer("weight", torch.zeros(num_layers, feature_count))
        self.register_buffer("bias", torch.zeros(()))
        self.register_buffer("head_weight", torch.ones(()))
        generator_weight = torch.zeros(generator_count, num_layers, feature_count)
        self.register_buffer("generator_weight", generator_weight if generator_count else None)
        self.register_buffer("generator_bias", torch.zeros(generator_count) if generator_count else None)

    def set_buffers(self, buffers: Mapping[str, Tensor]) -> None:
        """Install a solution. The number of generators may differ from the previous one's."""
        for name, buffer in buffers.items():
            setattr(self, name, buffer.to(self.weight))

    def score_generators(self, statistics: Tensor) -> Tensor:
        """Return (batch, generator) scores. A generator fits if its score is above 0."""
        if self.generator_weight is None or self.generator_bias is None:
            return statistics.new_zeros(statistics.shape[0], 0)
        return (statistics - self.center).flatten(1) @ self.generator_weight.flatten(1).T + self.generator_bias

    def reset_weights(self) -> None:
        """Make `forward` return `head_logits` unchanged."""
        self.weight.zero_()
        self.bias.zero_()
        self.head_weight.fill_(1)

    def forward(self, statistics: Tensor, head_logits: Tensor | None = None) -> Tensor:
        score = ((statistics - self.center) * self.weight).sum(dim=2).sum(dim=1) + self.bias
        logits = torch.stack([score, -score], dim=1) / 2
        return logits if head_logits is None else logits + self.head_weight * head_logits
