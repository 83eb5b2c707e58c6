"""The prompts of the Oiso Prompt baseline."""

from typing import Any

import torch
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts, compute_query
from rf_prompt_peft.backbone.encoder import extend_mask, run_layers, run_stem
from rf_prompt_peft.backbone.families import Encoder, Family


class InputTokens(Prompts):
    """Five tokens prepended to the frames before the positional convolution. The head receives their outputs too."""

    caches_stem = False

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)
        conv: Any = next(module for module in encoder.pos_conv_embed.modules() if hasattr(module, "kernel_size"))
        self.tokens = nn.Parameter(conv.weight.detach().flatten(1)[:, 0].float().repeat(5, 1))

    @classmethod
    def supports_family(cls, family: Family) -> bool:
        return not family.is_conformer

    def run_frozen(self, encoder: Encoder, projected: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return projected, compute_query(projected, mask)

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        tokens = self.tokens.to(inputs.states.dtype).expand(inputs.states.shape[0], -1, -1)
        states = torch.cat([tokens, inputs.states], dim=1)
        mask = extend_mask(inputs.mask, states.shape[1])
        return PromptedOutput(run_layers(encoder, run_stem(encoder, states, mask), mask, self.num_layers))
