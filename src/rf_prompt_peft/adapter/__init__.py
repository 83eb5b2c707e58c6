"""RF-Prompt as a PEFT method. Importing this package registers it."""

from peft import mapping

from rf_prompt_peft.adapter.config import RFPromptConfig, RFPromptType
from rf_prompt_peft.adapter.model import RFPromptModel

# `register_peft_method` accepts only members of peft's own enum, so its registry entries are written directly.
mapping.PEFT_TYPE_TO_CONFIG_MAPPING[RFPromptType.RF_PROMPT] = RFPromptConfig  # type: ignore[index]
mapping.PEFT_TYPE_TO_TUNER_MAPPING[RFPromptType.RF_PROMPT] = RFPromptModel  # type: ignore[index]
mapping.PEFT_TYPE_TO_PREFIX_MAPPING[RFPromptType.RF_PROMPT] = RFPromptModel.prefix  # type: ignore[index]

__all__ = ["RFPromptConfig", "RFPromptModel"]
