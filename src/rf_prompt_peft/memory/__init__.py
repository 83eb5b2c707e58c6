"""The closed-form memory as an estimator on tensors: accumulate each task's statistics, then solve a ridge."""

from rf_prompt_peft.memory.attribution import solve_attribution
from rf_prompt_peft.memory.ridge import RidgeSolution, solve_ridge
from rf_prompt_peft.memory.state import FeatureSpec, MemoryState
from rf_prompt_peft.memory.task_statistics import TaskStatistics

__all__ = ["FeatureSpec", "MemoryState", "RidgeSolution", "TaskStatistics", "solve_attribution", "solve_ridge"]
