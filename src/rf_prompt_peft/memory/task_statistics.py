"""The sufficient statistics of one task. They do not depend on any other task."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import torch
from torch import Tensor

from rf_prompt_peft.labels import FAKE
from rf_prompt_peft.memory.moments import Moments

# The directions kept for each class.
MAX_TRAIN_RANK, MAX_DEV_RANK = 256, 96
# The fields of `TaskStatistics` that hold moments. They are also keys of `method.safetensors`.
MOMENT_FIELDS = ("train", "dev", "generators")


@dataclass
class TaskStatistics:
    """An incremental estimator's state: call `partial_fit` for each batch, then `compress`."""

    # One name, except for the single block that all tasks of a format 1 state form.
    names: list[str]
    # Identifies the task's audio.
    digest: str = ""
    # By label. A task may lack a class.
    train: dict[int, Moments] = field(default_factory=dict)
    dev: dict[int, Moments] = field(default_factory=dict)
    # By generator name, without directions.
    generators: dict[str, Moments] = field(default_factory=dict)
    # By label.
    dev_recording_counts: Counter[int] = field(default_factory=Counter)
    # The threshold is lowered until at most this fraction of the real dev examples of all tasks is expected below it.
    max_false_alarm_rate: float | None = None
    # Used by `compress`, and not stored.
    max_train_rank: int = MAX_TRAIN_RANK

    def partial_fit(
        self, features: Tensor, labels: Tensor, weights: Tensor, generators: Sequence[str] = (), is_dev: bool = False
    ) -> None:
        """Add examples, (example, layer, feature). `generators` names each training example's generator."""
        batch = type(self)(self.names)
        for label in labels.unique().tolist():
            moments = Moments.from_examples(features[labels == label], weights[labels == label])
            (batch.dev if is_dev else batch.train)[label] = moments
        for name in {name for name, label in zip(generators, labels, strict=False) if label == FAKE}:
            selected = torch.tensor([generator == name for generator in generators]) & (labels == FAKE)
            batch.generators[name] = Moments.from_examples(features[selected], weights[selected])
        self += batch

    def __iadd__(self, other: Self) -> Self:
        for part in MOMENT_FIELDS:
            own = getattr(self, part)
            for key, moments in getattr(other, part).items():
                own[key] = own[key] + moments if key in own else moments
        # Twice the final rank bounds the memory use, and loses little.
        self.compress(rank_factor=2)
        return self

    def compress(self, rank_factor: int = 1) -> None:
        train_rank = rank_factor * self.max_train_rank
        self.train = {label: moments.truncate(train_rank) for label, moments in self.train.items()}
        self.dev = {label: moments.sketch(rank_factor**2 * MAX_DEV_RANK) for label, moments in self.dev.items()}
        self.generators = {name: moments.drop_directions() for name, moments in sorted(self.generators.items())}


@dataclass(frozen=True)
class Block:
    """One class of one task's split, with the integer weight that balances it with the other class and tasks."""

    label: int
    weight: int
    moments: Moments

    @property
    def count(self) -> float:
        return self.weight * float(self.moments.count)


def list_blocks(
    tasks: Sequence[TaskStatistics], split: Literal["train", "dev"], balance_tasks: bool = True
) -> list[Block]:
    """Return the blocks in an order that does not depend on the tasks' order, and with it the rounding."""
    splits = [getattr(task, split) for task in sorted(tasks, key=lambda task: (task.digest, task.names))]
    sizes, blocks = [max(float(moments.count) for moments in classes.values()) for classes in splits], []
    for classes, size in zip(splits, sizes, strict=True):
        # A small task would be lost beside a large one, and at an equal weight it would displace it.
        task_weight = round((max(sizes) / size) ** 0.5) if balance_tasks else 1
        for label, moments in sorted(classes.items()):
            blocks.append(Block(label, task_weight * round(size / float(moments.count)), moments))
    return blocks


def compute_mean(blocks: Sequence[Block]) -> Tensor:
    total = torch.stack([block.count * block.moments.mean.double() for block in blocks]).sum(dim=0)
    return total / sum(block.count for block in blocks)
