"""Continual audio deepfake detection with RF-Prompt, as a PEFT adapter. Importing this registers it with peft."""

from rf_prompt_peft.adapter import RFPromptConfig, RFPromptModel
from rf_prompt_peft.detection import Detector
from rf_prompt_peft.errors import RFPromptError

__version__ = "0.1.0"
__all__ = ["Detector", "RFPromptConfig", "RFPromptError", "RFPromptModel"]
