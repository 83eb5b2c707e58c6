"""Labeled clips: reading them from tables and corpora, and partitioning them into tasks."""

from rf_prompt_peft.data.audio_files import materialize_audio
from rf_prompt_peft.data.clips import Clip, Task
from rf_prompt_peft.data.loading import load_tasks
from rf_prompt_peft.data.sampling import limit_fakes

__all__ = ["Clip", "Task", "limit_fakes", "load_tasks", "materialize_audio"]
