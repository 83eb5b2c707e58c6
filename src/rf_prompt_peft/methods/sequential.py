"""Fine-tuning without any mechanism against forgetting."""

from dataclasses import replace

from rf_prompt_peft.adapter.config import PromptSettings, RFPromptConfig
from rf_prompt_peft.methods.base import Method
from rf_prompt_peft.methods.rf_prompt import RFPrompt


class Sequential(Method):
    """Fine-tunes only the head, on each task in turn."""

    prompts = "none"


class Joint(Sequential):
    """The offline reference: fine-tunes only the head, on the union of all tasks."""

    learns_at_once = True


class SequentialPrompt(RFPrompt):
    """The control for RF-Prompt, as in Table 9: a randomly initialized expert for each task, and no retention loss."""

    def adapter_config(self, settings: PromptSettings) -> RFPromptConfig:
        ablated = replace(settings, real_loss_weight=0, inherit_expert=False, orthogonality_loss_weight=0)
        return super().adapter_config(ablated)


class SinglePrompt(Method):
    """Fine-tunes the head and one prefix in every layer."""

    prompts = "single_prompt"


class LoRA(Method):
    """Fine-tunes the head and peft's LoRA on the query and value projections, on each task in turn."""

    prompts = "lora"
