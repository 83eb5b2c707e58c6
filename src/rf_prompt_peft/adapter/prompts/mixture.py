"""The prompts of the SMoPE baseline."""

from functools import partial

import torch
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts
from rf_prompt_peft.backbone.encoder import average_frames, run_layers
from rf_prompt_peft.backbone.families import Encoder

_MAX_LAYER_COUNT, _EXPERT_COUNT, _TOP_K = 6, 25, 5
# Selection penalties in training and in eval mode, as fractions of the range of a clip's scores.
_FREQUENT_PENALTY, _UNUSED_PENALTY = 0.4, 2.0
_LOSS_WEIGHT = 1e-5


class PrefixMixture(Prompts):
    """Each clip selects 5 of 25 key-value pairs per head. The parameters are (layer, head, expert, head_size)."""

    counts: Tensor  # how often each expert was in a training clip's top k
    unshared_counts: Tensor  # the part of `counts` that is not yet synchronized across processes
    frequent: Tensor
    old_keys: Tensor  # the keys at the end of the previous task

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)
        head_count, hidden_size = encoder.config.num_attention_heads, encoder.config.hidden_size
        shape = min(self.num_layers, _MAX_LAYER_COUNT), head_count, _EXPERT_COUNT, hidden_size // head_count
        self.expert_keys, self.expert_values = nn.Parameter(torch.rand(shape)), nn.Parameter(torch.rand(shape))
        self.register_buffer("counts", torch.zeros(shape[:3], dtype=torch.long))
        self.register_buffer("unshared_counts", self.counts.clone(), persistent=False)
        self.register_buffer("frequent", torch.zeros(shape[:3], dtype=torch.bool))
        self.register_buffer("old_keys", torch.zeros(shape))

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        routes: dict[int, tuple[Tensor, Tensor]] = {}
        prefixes = [partial(self._apply_prefix, index, inputs.mask, routes) for index in range(len(self.counts))]
        frames = run_layers(encoder, inputs.states, inputs.mask, self.num_layers, prefixes=prefixes)
        if not self.training:
            return PromptedOutput(frames)
        scores, selected = (torch.stack(tensors, dim=1) for tensors in zip(*routes.values(), strict=True))
        self.counts += (batch_counts := _compute_top_k_mask(scores).sum(dim=0))
        self.unshared_counts += batch_counts
        loss = compute_routing_loss(scores, selected) + self.compute_old_routing_loss()
        return PromptedOutput(frames, _LOSS_WEIGHT * loss)

    @torch.no_grad()
    def start_task(self) -> None:
        self.old_keys.copy_(self.expert_keys)
        used_count = (self.counts > 0).sum(dim=2, keepdim=True)
        self.frequent |= (self.counts > 0) & (self.counts * used_count >= self.counts.sum(dim=2, keepdim=True))

    def select_experts(self, layer_index: int, scores: Tensor) -> Tensor:
        """Return the indices of the top k experts after the penalties. `scores` is (batch, head, expert)."""
        if self.training:
            penalty = _FREQUENT_PENALTY * self.frequent[layer_index]
        else:
            penalty = _UNUSED_PENALTY * (self.counts[layer_index] == 0)
        return (scores - penalty * _compute_range(scores)).topk(_TOP_K).indices

    def compute_old_routing_loss(self) -> Tensor:
        """Return the loss that keeps each frequent expert's old key selecting the same experts."""
        with torch.autocast(self.counts.device.type, enabled=False):
            log_probabilities = (self.old_keys @ self.expert_keys.mT).log_softmax(dim=3)
            losses = -(log_probabilities * _compute_top_k_mask(self.old_keys @ self.old_keys.mT)).sum(dim=3)
        return ((losses * self.frequent).sum(dim=2) / self.frequent.sum(dim=2).clamp(min=1)).sum()

    def _apply_prefix(self, index: int, mask: Tensor | None, routes: dict, queries: Tensor) -> tuple[Tensor, Tensor]:
        """The `Prefix` of layer `index`. It records the scores and the selection in `routes`."""
        scores = (average_frames(queries.transpose(1, 2), mask)[:, :, None] * self.expert_keys[index]).sum(dim=3)
        selected = self.select_experts(index, scores)
        routes[index] = scores, selected
        # `take_along_dim` would specialize an export to one batch size.
        values = self.expert_values[index].expand(scores.shape[0], -1, -1, -1)
        values = values.gather(2, selected[..., None].expand(-1, -1, -1, values.shape[3]))
        return scores.gather(2, selected)[:, :, None], values


def compute_routing_loss(scores: Tensor, selected: Tensor) -> Tensor:
    """Return the margin loss of the selected experts against the others, summed over layers and heads."""
    unselected = torch.ones_like(scores).scatter(-1, selected, 0)
    log_probabilities = (scores + _FREQUENT_PENALTY * _compute_range(scores) * unselected).log_softmax(dim=-1)
    return -log_probabilities.gather(-1, selected).sum() / len(scores)


def _compute_top_k_mask(scores: Tensor) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(_TOP_K).indices, True)


def _compute_range(scores: Tensor) -> Tensor:
    return (scores.amax(dim=-1, keepdim=True) - scores.amin(dim=-1, keepdim=True)).detach()
