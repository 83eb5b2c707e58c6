"""The trainable tensors that are injected into the frozen encoder: RF-Prompt's bank and the baselines' prompts."""

from rf_prompt_peft.adapter.prompts.base import Prompts

__all__ = ["Prompts"]
