"""Prefix attention: additional keys and values for each head, which are not projected and have no queries."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Maps the frames' queries, (batch, head, frame, head_size), to their unscaled logits on the prefix, and its values.
Prefix = Callable[[Tensor], tuple[Tensor, Tensor]]


def create_fixed_prefix(rows: Tensor) -> Prefix:
    """Return the prefix whose `rows` are p keys followed by p values: (2p, hidden), or (batch, 2p, hidden)."""
    return partial(_apply_fixed_prefix, rows)


def attend_with_prefix(attention: Any, hidden: Tensor, prefix: Prefix, mask: Tensor | None) -> Tensor:
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    query, key, value = (_split_heads(project(hidden), attention.num_heads).contiguous() for project in projections)
    prefix_logits, prefix_values = (tensor.to(query.dtype) for tensor in prefix(query))
    logits = query @ key.mT
    if mask is not None:
        logits = logits.masked_fill(~mask[:, None, None], -torch.inf)
    logits = torch.cat([prefix_logits.expand(*logits.shape[:3], -1), logits], dim=3) * attention.scaling
    output = logits.softmax(dim=3) @ torch.cat([prefix_values.expand(value.shape[0], -1, -1, -1), value], dim=2)
    return attention.out_proj(output.transpose(1, 2).flatten(2))


def _apply_fixed_prefix(rows: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = _split_heads(rows.to(query.dtype), query.shape[1]).chunk(2, dim=-2)
    # Expanded, so that the product's rounding is independent of the batch size.
    return query @ keys.expand(query.shape[0], -1, -1, -1).mT, values


def _split_heads(rows: Tensor, head_count: int) -> Tensor:
    return rows.unflatten(-1, (head_count, -1)).transpose(-3, -2)
