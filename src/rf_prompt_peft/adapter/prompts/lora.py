"""The LoRA baseline: peft's LoRA layers on the attention's query and value projections."""

from typing import Any

from peft import LoraConfig
from peft.tuners import lora

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts
from rf_prompt_peft.backbone.encoder import run_layers
from rf_prompt_peft.backbone.families import Encoder, Family

# The names in the Transformer families, then those in the Conformer families.
_TARGET_SUFFIXES = (".q_proj", ".v_proj", ".linear_q", ".linear_v")


class LoraForward(Prompts):
    """Runs the encoder's layers after the cache. It has no parameters: they are in the layers of `add_lora_layers`."""

    def __init__(self, config: RFPromptConfig, encoder: Encoder) -> None:
        super().__init__(config)

    @classmethod
    def supports_family(cls, family: Family) -> bool:
        # WavLM's attention reads its projections' weights and never calls their forward.
        return not family.has_position_bias

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        return PromptedOutput(run_layers(encoder, inputs.states, inputs.mask, self.num_layers))


def add_lora_layers(encoder: Encoder, adapter_name: str, config: RFPromptConfig) -> None:
    """Add the LoRA matrices of `adapter_name` to the first `config.num_layers` layers."""
    lora_config = LoraConfig(r=config.lora_rank, lora_alpha=config.lora_alpha)
    options: dict[str, Any] = {"config": lora_config, "r": lora_config.r, "lora_alpha": lora_config.lora_alpha}
    for layer in encoder.layers[: config.num_layers]:
        for path, module in list(layer.named_modules()):
            if isinstance(module, lora.Linear):
                module.update_layer(adapter_name, **options)
            elif path.endswith(_TARGET_SUFFIXES):
                layer.set_submodule(path, lora.Linear(module, adapter_name, **options))


def get_lora_layers(encoder: Encoder) -> dict[str, lora.Linear]:
    """Return the encoder's LoRA layers by path."""
    return {path: module for path, module in encoder.named_modules() if isinstance(module, lora.Linear)}


def remove_lora_layers(encoder: Encoder) -> None:
    for path, module in get_lora_layers(encoder).items():
        encoder.set_submodule(path, module.get_base_layer())
