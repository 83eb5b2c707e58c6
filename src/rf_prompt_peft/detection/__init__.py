"""Inference: from recordings to verdicts."""

from rf_prompt_peft.detection.detector import Detector, WindowScorer
from rf_prompt_peft.detection.result import Result, Segment

__all__ = ["Detector", "Result", "Segment", "WindowScorer"]
