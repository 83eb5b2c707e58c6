"""Continual-learning methods. Each is a subclass of `Method`, whose hooks are all that the trainer calls."""

from rf_prompt_peft.methods.base import Lesson, Method, StatefulMethod
from rf_prompt_peft.methods.baselines import EWC, OWM, RAWM, RWM, KAPrompt, LwF, OisoPrompt, RegO, SMoPE
from rf_prompt_peft.methods.memory import MemoryOnly, RFPromptMemory
from rf_prompt_peft.methods.registry import METHODS, create_method, get_method_settings
from rf_prompt_peft.methods.rf_prompt import RFPrompt
from rf_prompt_peft.methods.sequential import Joint, LoRA, Sequential, SequentialPrompt, SinglePrompt

__all__ = [
    "EWC",
    "METHODS",
    "OWM",
    "RAWM",
    "RWM",
    "Joint",
    "KAPrompt",
    "Lesson",
    "LoRA",
    "LwF",
    "MemoryOnly",
    "Method",
    "OisoPrompt",
    "RFPrompt",
    "RFPromptMemory",
    "RegO",
    "SMoPE",
    "Sequential",
    "SequentialPrompt",
    "SinglePrompt",
    "StatefulMethod",
    "create_method",
    "get_method_settings",
]
