"""Source attribution: a ridge regression from the features to each generator's indicator."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rf_prompt_peft.memory.moments import Moments
from rf_prompt_peft.memory.ridge import solve_normal_equations
from rf_prompt_peft.memory.task_statistics import TaskStatistics, list_blocks

_PENALTY = 0.1
# A generator fits if its output reaches this fraction of the mean output on its own training examples.
MIN_RELATIVE_SCORE = 0.25
# The published weights of a generator with less total weight would reveal single examples.
_MIN_EXAMPLE_WEIGHT = 3


def solve_attribution(tasks: Sequence[TaskStatistics], center: Tensor) -> tuple[list[str], Tensor, Tensor]:
    """Return the generators' names, and the weight and bias of scores on x - `center` that are above 0 for a fit."""
    generators: dict[str, Moments] = {}
    for task in sorted(tasks, key=lambda task: task.digest):
        for name, moments in task.generators.items():
            generators[name] = generators[name] + moments if name in generators else moments
    names = sorted(name for name, moments in generators.items() if moments.count >= _MIN_EXAMPLE_WEIGHT)
    if not names:
        return [], torch.empty(0), torch.empty(0)
    counts = torch.stack([generators[name].count for name in names])
    offsets = torch.stack([generators[name].mean for name in names]) - center
    blocks = list_blocks(tasks, "train")
    weight = solve_normal_equations(blocks, counts[:, None, None] * offsets, _PENALTY) / len(center)
    priors = counts / sum(block.count for block in blocks)
    # The ridge shrinks a rare generator's outputs most, so each is divided by its own mean.
    own_means = (weight * offsets).sum(dim=(1, 2)) + priors
    return names, weight / own_means[:, None, None], priors / own_means - MIN_RELATIVE_SCORE
