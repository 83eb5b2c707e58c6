"""Publishing detectors on the Hugging Face Hub, each task as a tagged revision."""

from rf_prompt_peft.hub.push import Destination, push_detectors

__all__ = ["Destination", "push_detectors"]
