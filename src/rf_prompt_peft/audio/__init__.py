"""From files, bytes and arrays to the standardized 16 kHz windows that a detector scores."""

from rf_prompt_peft.audio.decoding import SAMPLE_RATE, read_audio
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.audio.windows import WINDOW_SAMPLES, read_window, standardize_window

__all__ = ["SAMPLE_RATE", "WINDOW_SAMPLES", "Recording", "read_audio", "read_window", "standardize_window"]
