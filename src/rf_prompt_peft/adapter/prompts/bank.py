"""RF-Prompt's prompts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts
from rf_prompt_peft.adapter.prompts.subspaces import compute_overlap, compute_row_basis, sample_orthonormal_rows
from rf_prompt_peft.backbone.encoder import (
    average_frames,
    iterate_layer_outputs,
    normalize_post_norm_prompts,
    run_layers,
)
from rf_prompt_peft.backbone.families import Encoder, Family
from rf_prompt_peft.labels import REAL

NO_PARENT = -1


class PromptBank(Prompts):
    """The shared real prompt and the fake experts. All of its arithmetic is in float32.

    Attributes:
        real: The real prompt, (layer, token, hidden).
        experts: One fake expert per task, each (layer, token, hidden).
        anchor: The real prompt at the end of the previous task.
        bases: The tokens that each expert inherited, (expert, layer, token, hidden).
        parents: The index of each expert's parent, or -1.
    """

    anchor: Tensor
    bases: Tensor
    parents: Tensor

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)
        hidden_size = encoder.config.hidden_size
        expert_shape = (self.num_layers, config.num_fake_tokens, hidden_size)
        self.real = nn.Parameter(sample_orthonormal_rows((self.num_layers, config.num_real_tokens, hidden_size)))
        # One parameter per expert, so that weight decay cannot change the frozen ones.
        self.experts = nn.ParameterList(sample_orthonormal_rows(expert_shape) for _ in range(config.num_experts))
        self.register_buffer("anchor", torch.zeros(self.real.shape))
        self.register_buffer("bases", torch.zeros(config.num_experts, *expert_shape))
        self.register_buffer("parents", torch.full((config.num_experts,), NO_PARENT))
        self._basis_cache: tuple[object, Tensor] | None = None

    @classmethod
    def supports_family(cls, family: Family) -> bool:
        return True

    def forward(self, query: Tensor) -> Tensor:
        """Map queries, (batch, hidden), to prompts, (layer, batch, token, hidden)."""
        return F.dropout(self._fuse_prompts(self.real, query), self.config.prompt_dropout, self.training)

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        states, query, mask, labels = inputs
        prompts = self._normalize_prompts(encoder, self(query))
        uses_distillation = self.config.real_loss == "distillation" and len(self.experts) > 1 and self.training
        if not uses_distillation or labels is None or not (is_real := labels == REAL).any():
            return PromptedOutput(run_layers(encoder, states, mask, self.num_layers, prompts=prompts))
        outputs = list(iterate_layer_outputs(encoder, states, mask, self.num_layers, prompts))
        real_mask = None if mask is None else mask[is_real]
        means = [average_frames(output[is_real], real_mask) for output in outputs[: self.config.real_loss_layers]]
        with torch.no_grad():
            teacher_prompts = self._normalize_prompts(encoder, self._fuse_prompts(self.anchor, query[is_real]))
            teacher_outputs = iterate_layer_outputs(encoder, states[is_real], real_mask, len(means), teacher_prompts)
            targets = torch.stack([average_frames(output, real_mask) for output in teacher_outputs])
        loss = self.config.real_loss_weight * (1 - F.cosine_similarity(torch.stack(means), targets, dim=2)).mean()
        return PromptedOutput(outputs[-1], _restrict_gradient(loss, self.real))

    def compute_routing_weights(self, query: Tensor) -> Tensor:
        """Return Eq. 5, as (batch, expert)."""
        with torch.autocast(query.device.type, enabled=False):
            return self._route_queries(query, self._stack_experts())

    @torch.no_grad()
    def add_expert(self, mean_query: Tensor) -> int | None:
        """Anchor the real prompt, freeze the experts, add one, and return its parent's index."""
        with torch.autocast(mean_query.device.type, enabled=False):
            experts = self._stack_experts()
            old_rows = _flatten_experts(experts) if self.config.orthogonal_init else None
            directions = sample_orthonormal_rows(experts[0].shape, orthogonal_to=old_rows).to(experts)
            if self.config.inherit_expert:
                parent = int((_compute_signatures(experts) @ mean_query.float()).argmax())
                base = experts[parent]
                step_size = self.config.init_scale * base.norm(dim=-1, keepdim=True).clamp(min=1e-8)
                expert = base + step_size * directions
            else:
                parent, base, expert = NO_PARENT, torch.zeros_like(experts[0]), directions
        self.anchor.copy_(self.real)
        self.bases = torch.cat([self.bases, base[None].to(self.bases)])
        self.parents = torch.cat([self.parents, self.parents.new_tensor([parent])])
        self.experts.append(nn.Parameter(expert.to(self.real)))
        self.config.num_experts = len(self.experts)
        self.freeze_old_experts()
        return None if parent == NO_PARENT else parent

    def freeze_old_experts(self) -> None:
        for expert in list(self.experts)[:-1]:
            expert.requires_grad_(False)
            # An optimizer that still holds this expert would keep applying a stale gradient.
            expert.grad = None

    def compute_retention_losses(self) -> dict[str, Tensor]:
        """Return Eq. 2 and Eq. 4, unweighted. Both are zero in the first task."""
        real = orthogonality = torch.zeros((), device=self.real.device)
        if len(self.experts) > 1:
            with torch.autocast(self.real.device.type, enabled=False):
                if self.config.num_real_tokens:
                    cosines = F.cosine_similarity(self.real.float(), self.anchor.float(), dim=-1)
                    real = (1 - cosines[: self.config.real_loss_layers]).mean()
                overlaps = compute_overlap((self.experts[-1] - self.bases[-1]).float(), self._get_old_residual_basis())
                orthogonality = overlaps[: self.config.orthogonality_loss_layers].mean()
        return {"real": real, "orthogonality": orthogonality}

    def compute_penalty(self) -> Tensor:
        """Return the weighted retention losses, which training adds to the cross-entropy."""
        losses, config = self.compute_retention_losses(), self.config
        anchor_weight = config.real_loss_weight if config.real_loss == "anchor" else 0
        return anchor_weight * losses["real"] + config.orthogonality_loss_weight * losses["orthogonality"]

    def _fuse_prompts(self, real: Tensor, query: Tensor) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):
            experts = self._stack_experts()
            fake = torch.einsum("bk,kltw->lbtw", self._route_queries(query, experts), experts)
            return torch.cat([real.float()[:, None].expand(-1, query.shape[0], -1, -1), fake], dim=2)

    def _normalize_prompts(self, encoder: Encoder, prompts: Tensor) -> Tensor:
        return normalize_post_norm_prompts(encoder, prompts) if self.config.normalize_prompts else prompts

    def _stack_experts(self) -> Tensor:
        return torch.stack(list(self.experts)).float()

    def _route_queries(self, query: Tensor, experts: Tensor) -> Tensor:
        if self.config.routing == "uniform":
            return experts.new_full((query.shape[0], len(experts)), 1 / len(experts))
        return (query.float() @ _compute_signatures(experts).T / self.config.routing_temperature).softmax(dim=-1)

    def _get_old_residual_basis(self) -> Tensor:
        """Return the basis of the frozen experts' residuals, cached until a source tensor is moved or modified."""
        # Inference tensors have no version counter, so their cache key never matches.
        sources = self.bases, *list(self.experts)[:-1]
        key = [(tensor.data_ptr(), object() if tensor.is_inference() else tensor._version) for tensor in sources]
        if self._basis_cache is None or self._basis_cache[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                residuals = self._stack_experts() - self.bases.float()
                self._basis_cache = key, compute_row_basis(_flatten_experts(residuals[:-1]))
        return self._basis_cache[1]


def _restrict_gradient(loss: Tensor, parameter: Tensor) -> Tensor:
    """Return a term with the value of `loss` whose gradient reaches only `parameter`."""
    if not (loss.requires_grad and parameter.requires_grad):
        return loss.detach()
    (gradient,) = torch.autograd.grad(loss, parameter, retain_graph=True)
    return loss.detach() + (gradient * (parameter - parameter.detach())).sum()


def _compute_signatures(experts: Tensor) -> Tensor:
    return F.normalize(experts.mean(dim=(1, 2)), dim=-1)


def _flatten_experts(experts: Tensor) -> Tensor:
    """Reshape (expert, layer, token, hidden) to (layer, row, hidden)."""
    return experts.transpose(0, 1).flatten(1, 2)
