"""The paper's comparison methods, as its authors ran them. docs/methods.md says how they differ from the originals."""

from rf_prompt_peft.methods.baselines.last_layer import OWM, RAWM, RWM, RegO
from rf_prompt_peft.methods.baselines.prompt_tuning import KAPrompt, OisoPrompt, SMoPE
from rf_prompt_peft.methods.baselines.regularization import EWC, LwF

__all__ = ["EWC", "OWM", "RAWM", "RWM", "KAPrompt", "LwF", "OisoPrompt", "RegO", "SMoPE"]
