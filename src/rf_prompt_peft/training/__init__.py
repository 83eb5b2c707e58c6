"""Algorithm 1: `TaskTrainer` trains one task, `run_continual` a sequence of tasks, and `teach` adds one task."""

from rf_prompt_peft.training.arguments import ContinualArguments, RunArguments, TeachArguments
from rf_prompt_peft.training.run import run_continual
from rf_prompt_peft.training.teach import teach
from rf_prompt_peft.training.trainer import TaskTrainer

__all__ = ["ContinualArguments", "RunArguments", "TaskTrainer", "TeachArguments", "run_continual", "teach"]
