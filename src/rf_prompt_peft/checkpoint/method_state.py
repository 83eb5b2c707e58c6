"""The versioned tensors that a method carries between tasks outside the adapter. Scoring does not need them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from rf_prompt_peft.errors import check_format_version

METHOD_STATE_NAME = "method.safetensors"
MISSING_STATE_MESSAGE = (
    f"This detector lacks {METHOD_STATE_NAME}, which its method needs to learn, unlearn or merge. "
    "It can still score. Ask whoever trained it for that file, or start a new detector."
)
_VERSION_KEY = "format_version"


def pack_state(tensors: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """Return `tensors` as safetensors can store them, with their format version."""
    packed = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    return {_VERSION_KEY: torch.tensor(version), **packed}


def unpack_state(state: Mapping[str, Tensor], max_version: int) -> dict[str, Tensor]:
    """Return the tensors of a packed state, or raise `FormatVersionError`. A missing file's state is empty."""
    check_format_version(f"This detector's {METHOD_STATE_NAME}", int(state.get(_VERSION_KEY, 0)), max_version)
    return {name: tensor for name, tensor in state.items() if name != _VERSION_KEY}
