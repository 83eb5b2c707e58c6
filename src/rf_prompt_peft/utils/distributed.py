"""Sharding and synchronization across the ranks of an Accelerate launch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

from rf_prompt_peft.errors import RFPromptError

T = TypeVar("T")


def get_local_shard(items: Sequence[T]) -> Sequence[T]:
    """Return this rank's contiguous shard of `items`, so that gathering over the ranks restores their order.

    Unlike `PartialState.split_between_processes`, it repeats no item when there are fewer items than ranks.
    """
    state = PartialState()
    shard_size = -(-len(items) // state.num_processes)
    return items[state.process_index * shard_size : (state.process_index + 1) * shard_size]


def broadcast_from_main(value: T) -> T:
    """Return the main rank's `value` on every rank."""
    return broadcast_object_list([value])[0]


@contextlib.contextmanager
def synchronize_errors() -> Iterator[bool]:
    """Yield whether this is the main rank, and synchronize all ranks on exit.

    If one rank raises `RFPromptError` or `OSError`, the others raise an `RFPromptError` with its message.
    """
    try:
        yield PartialState().is_main_process
    except (RFPromptError, OSError) as error:
        gather_object([error if isinstance(error, RFPromptError) else RFPromptError(str(error))])
        raise
    if errors := gather_object([]):
        raise errors[0]
