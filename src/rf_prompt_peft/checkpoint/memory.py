"""From a memory's stored state to its adapter's weights and config, without the backbone."""

from collections.abc import Mapping
from json import JSONDecodeError

import torch
from torch import Tensor

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.checkpoint.method_state import METHOD_STATE_NAME, MISSING_STATE_MESSAGE, unpack_state
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.memory import FeatureSpec, MemoryState, RidgeSolution, solve_attribution, solve_ridge
from rf_prompt_peft.memory.state import FORMAT_VERSION
from rf_prompt_peft.memory.task_statistics import compute_mean, list_blocks
from rf_prompt_peft.utils.hub import get_publishable_name


def get_feature_spec(config: RFPromptConfig) -> FeatureSpec:
    """Describe a memory's features. A local backbone's path is omitted, because the state may be published."""
    assert config.memory_first_layer and config.num_layers and config.memory_width
    return FeatureSpec(
        get_publishable_name(config.base_model_name_or_path),
        config.revision,
        config.backbone_fingerprint,
        config.memory_first_layer,
        config.num_layers,
        config.memory_width,
        config.memory_statistics,
    )


def read_memory_state(
    packed: Mapping[str, Tensor], config: RFPromptConfig, task_names: list[str], center: Tensor
) -> MemoryState:
    """Unpack the state of the adapter that has `config`, the history's `task_names` and the memory's `center`."""
    if not packed:
        raise CheckpointError(MISSING_STATE_MESSAGE)
    spec = get_feature_spec(config)
    try:
        state = MemoryState.from_tensors(unpack_state(packed, FORMAT_VERSION), spec, task_names)
    except (KeyError, TypeError, UnicodeError, JSONDecodeError) as error:
        raise CheckpointError(f"This detector's {METHOD_STATE_NAME} is not a memory's. Copy it again.") from error
    # Some saved memories were solved with unbalanced tasks.
    if state.spec != spec or not any(_has_center(state, center, balance_tasks) for balance_tasks in (True, False)):
        raise CheckpointError(
            f"This detector's {METHOD_STATE_NAME} is from another detector or another task. Copy its own beside it."
        )
    return state


def _has_center(state: MemoryState, center: Tensor, balance_tasks: bool) -> bool:
    blocks = list_blocks(state.tasks, "train", balance_tasks)
    mean = compute_mean(blocks).float() if blocks else torch.zeros(center.shape)
    return mean.shape == center.shape and torch.allclose(mean, center.cpu(), 1e-5, 1e-6)


def solve_memory(state: MemoryState, config: RFPromptConfig) -> tuple[dict[str, Tensor], RidgeSolution]:
    """Return the solved buffers of `MemoryHead` and the solution, and set the generators' names in `config`."""
    solution = solve_ridge(state.tasks)
    buffers = {"center": solution.center, "weight": solution.weight, "bias": torch.tensor(solution.bias)}
    config.generator_names, generator_weight, generator_bias = solve_attribution(state.tasks, solution.center)
    if config.generator_names:
        buffers |= {"generator_weight": generator_weight, "generator_bias": generator_bias}
    return {name: buffer.float().contiguous() for name, buffer in buffers.items()}, solution
