"""Run directories, which training writes and which reports and publishing read."""

from rf_prompt_peft.runs.directory import RunDirectory

__all__ = ["RunDirectory"]
