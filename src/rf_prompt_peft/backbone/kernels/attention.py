"""Matmul-based attention on a CPU: for bfloat16, from which torch's fused kernel gains nothing, and for W2V-BERT."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.masking_utils import AttentionMaskInterface, eager_mask

MATMUL_ATTENTION = "rf_prompt_matmul"


def enable_matmul_attention(backbone: PreTrainedModel) -> None:
    backbone.set_attn_implementation(MATMUL_ATTENTION)
    for module in backbone.modules():
        if hasattr(module, "distance_embedding"):
            module.position_embeddings_type = None  # type: ignore[assignment]  # replaced by `_compute_distance_bias`


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float,
    position_bias: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    # Unlike transformers' eager attention, this scales the smaller tensor and copies the keys without transposing.
    query = (query * scaling).contiguous()
    scores = query @ key.contiguous().mT
    if position_bias is None and hasattr(module, "distance_embedding"):
        scores = scores + _compute_distance_bias(module, query)
    for bias in (position_bias, attention_mask):
        if bias is not None:
            scores = scores + bias
    weights = scores.softmax(dim=-1)
    return (weights @ value).transpose(1, 2), weights


def _compute_distance_bias(module: Any, query: Tensor) -> Tensor:
    """Return W2V-BERT's relative-key bias, with one product per clamped distance instead of per pair of frames."""
    positions, left = torch.arange(query.shape[2], device=query.device), module.left_max_position_embeddings
    distances = (positions - positions[:, None]).clamp(-left, module.right_max_position_embeddings) + left
    bias_by_distance = query @ module.distance_embedding.weight.T.to(query.dtype)
    return bias_by_distance.gather(3, distances.expand(*query.shape[:2], -1, -1))


AttentionInterface.register(MATMUL_ATTENTION, _compute_attention)
AttentionMaskInterface.register(MATMUL_ATTENTION, eager_mask)
