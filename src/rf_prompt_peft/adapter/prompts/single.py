"""The prompts of the SinglePrompt baseline."""

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts, create_prefix_parameter
from rf_prompt_peft.backbone.encoder import run_layers
from rf_prompt_peft.backbone.families import Encoder
from rf_prompt_peft.backbone.prefix import create_fixed_prefix


class SinglePrefix(Prompts):
    """Five keys and five values in every layer, shared by all tasks."""

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)
        self.prefix = create_prefix_parameter(self.num_layers, 2 * 5, encoder.config.hidden_size)

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        prefixes = [create_fixed_prefix(rows) for rows in self.prefix]
        return PromptedOutput(run_layers(encoder, inputs.states, inputs.mask, self.num_layers, prefixes=prefixes))
