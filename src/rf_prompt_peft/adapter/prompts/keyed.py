"""The prompts of the KA-Prompt baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts, create_prefix_parameter
from rf_prompt_peft.backbone.encoder import average_frames, run_final_layer_norm, run_layers, run_stem
from rf_prompt_peft.backbone.families import Encoder
from rf_prompt_peft.backbone.prefix import create_fixed_prefix
from rf_prompt_peft.errors import InvalidArgumentError

_SHARED_LAYER_COUNT, _MAX_TASK_LAYER_COUNT = 2, 3
_KEY_LOSS_WEIGHT = 0.5


class KeyedPrefixes(Prompts):
    """A shared prefix in the first two layers, and in the next three the prefix of the task with the closest key."""

    caches_stem = False

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)
        layer_count = min(self.num_layers - _SHARED_LAYER_COUNT, _MAX_TASK_LAYER_COUNT)
        if layer_count < 1:
            raise InvalidArgumentError(f"`num_layers` is {self.num_layers}, but ka_prompt requires at least 3.")
        hidden_size, tasks = encoder.config.hidden_size, range(config.num_experts)
        self.shared = create_prefix_parameter(_SHARED_LAYER_COUNT, 2 * 2, hidden_size)
        self.experts = nn.ParameterList(create_prefix_parameter(layer_count, 2 * 10, hidden_size) for _ in tasks)
        self.task_keys = nn.ParameterList(create_prefix_parameter(hidden_size) for _ in tasks)

    def run_frozen(self, encoder: Encoder, projected: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        states = run_stem(encoder, projected, mask)
        output = run_final_layer_norm(encoder, run_layers(encoder, states, mask, self.num_layers))
        return states, average_frames(output.detach(), mask)

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        expert = self.experts[-1] if self.training else self.get_closest_experts(inputs.query)
        frames = self.run_with_expert(encoder, inputs.states, inputs.mask, self.shared, expert)
        key_loss = (1 - F.cosine_similarity(inputs.query, self.task_keys[-1])).mean() if self.training else 0.0
        return PromptedOutput(frames, _KEY_LOSS_WEIGHT * key_loss)

    def run_with_expert(
        self, encoder: Encoder, states: Tensor, mask: Tensor | None, shared: Tensor, expert: Tensor
    ) -> Tensor:
        """Run the layers with these prefixes. `expert` is (layer, row, hidden), or (batch, layer, row, hidden)."""
        prefixes = [create_fixed_prefix(rows) for rows in (*shared, *expert.unbind(dim=-3))]
        return run_layers(encoder, states, mask, self.num_layers, prefixes=prefixes)

    def get_closest_experts(self, query: Tensor, candidates: slice = slice(None)) -> Tensor:
        return torch.stack(list(self.experts)[candidates])[self._find_closest_keys(query, candidates)]

    def add_expert(self, mean_query: Tensor) -> None:
        """Start a task with a copy of the closest task's key and prefix."""
        parent = int(self._find_closest_keys(mean_query[None], slice(None)))
        for parameters in (self.experts, self.task_keys):
            parameters.append(nn.Parameter(parameters[parent].detach().clone()))
        self.config.num_experts = len(self.experts)
        self.freeze_old_experts()

    def freeze_old_experts(self) -> None:
        for parameter in (*list(self.experts)[:-1], *list(self.task_keys)[:-1]):
            parameter.requires_grad_(False)

    def _find_closest_keys(self, query: Tensor, candidates: slice) -> Tensor:
        return F.cosine_similarity(query[:, None], torch.stack(list(self.task_keys)[candidates]), dim=2).argmax(dim=1)
