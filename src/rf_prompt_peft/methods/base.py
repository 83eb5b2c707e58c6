"""The interface between the trainer and a continual-learning method."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from rf_prompt_peft.adapter.config import PromptKind, PromptSettings, RFPromptConfig
from rf_prompt_peft.adapter.model import MAX_PARENT_CLIPS, AdaptedModel
from rf_prompt_peft.calibration import fit_calibration
from rf_prompt_peft.checkpoint.method_state import MISSING_STATE_MESSAGE, pack_state, unpack_state
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.features.scoring import score_clips
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.labels import FAKE
from rf_prompt_peft.utils.distributed import get_local_shard

_STATE_VERSION = 1


@dataclass(frozen=True)
class Lesson:
    """The model and the data of one task, as passed to a method's hooks.

    Attributes:
        model: The adapted model. Its head is `model.layer.head`.
        task: The task's name and its train, dev and eval clips.
        index: The number of tasks that the model learned before this one.
        features: `features.batches(clips)` yields the model's inputs for any of the task's clips.
        earlier_task_names: The names of the tasks that the model learned before this one.
    """

    model: AdaptedModel
    task: Task
    index: int
    features: FeatureStore
    earlier_task_names: Sequence[str] = ()

    def score(self, clips: Sequence[Clip]) -> np.ndarray:
        """Score clips in eval mode, without calibration. Every rank must call it.

        Args:
            clips: Any of the task's clips.

        Returns:
            The real logit minus the fake logit of each clip, on every rank.

        Raises:
            DivergenceError: A logit is not finite.
        """
        return score_clips(self.features, clips)

    def shuffled_batches(self, size: int = 32) -> Iterator[dict[str, Tensor]]:
        """Iterate over this rank's shard of one shuffled epoch. The caller reduces its results over the ranks.

        Args:
            size: The batch size.

        Returns:
            The model's keyword arguments for each batch of training clips, with `labels`.
        """
        clips = self.task.train
        shard = get_local_shard(torch.randperm(len(clips)).split(size))
        return self.features.batches([clips[index] for batch in shard for index in batch], "Training clips", size)

    def compute_mean_fake_query(self) -> Tensor:
        """Return the mean query of the first `MAX_PARENT_CLIPS` fake clips, which selects a new expert's parent."""
        fakes = [clip for clip in self.task.train if clip.label == FAKE][:MAX_PARENT_CLIPS]
        return torch.as_tensor(sum(batch["query"].sum(dim=0) for batch in self.features.batches(fakes))) / len(fakes)


class Method:
    """The hooks of Algorithm 1, in the order in which they run. The defaults fine-tune the adapter.

    Attributes:
        prompts: The kind of prompts in the adapter.
        learns_at_once: Whether a run merges all tasks into one.
        requires_both_classes: Whether every task needs real and fake recordings.
        min_training_clips: The number of different training clips that each class of a task needs.
    """

    prompts: ClassVar[PromptKind] = "rf_prompt"
    learns_at_once: ClassVar[bool] = False
    requires_both_classes: ClassVar[bool] = True
    min_training_clips: ClassVar[int] = 1

    def adapter_config(self, settings: PromptSettings) -> RFPromptConfig:
        """Create the config of a new adapter.

        Args:
            settings: The user's prompt options.

        Returns:
            The config to pass to `get_peft_model`.
        """
        return RFPromptConfig(**asdict(settings), prompts=self.prompts)

    def before_task(self, lesson: Lesson) -> None:
        """Run before the task's optimizer is created, with the same random state on every rank.

        A resumed run calls it again on the previous task's weights, so a copy of those need not be saved.

        Args:
            lesson: The task that starts.
        """

    def learn(self, lesson: Lesson, train: Callable[[], object]) -> None:
        """Fit the model to the task.

        Args:
            lesson: The current task.
            train: Runs the epochs and reloads the best one. A closed-form method does not call it.
        """
        train()

    def loss(self, model: AdaptedModel, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        """Compute the training loss of one batch.

        Args:
            model: The model in train mode.
            inputs: The batch's cached features and `labels`.
            outputs: The result of `model(**inputs)`, with `loss` and `logits`.

        Returns:
            The scalar to minimize.
        """
        return outputs.loss

    def after_backward(self, model: AdaptedModel) -> None:
        """Run before each optimizer step.

        Args:
            model: The model. Its gradients are already averaged over the ranks, and may be modified.
        """

    def after_step(self, model: AdaptedModel) -> None:
        """Run after each optimizer step.

        Args:
            model: The model with its updated weights.
        """

    def after_task(self, lesson: Lesson) -> None:
        """Run after `learn`.

        Args:
            lesson: The finished task. Its model has the best epoch's weights.
        """

    def calibration(
        self, differences: np.ndarray, labels: np.ndarray, earlier: Sequence[float | None]
    ) -> tuple[float, float]:
        """Fit the affine map from logit differences to log-odds.

        Args:
            differences: The logit differences of the dev recordings.
            labels: Their labels.
            earlier: The dev split's d' of each earlier task, where it is known.

        Returns:
            The scale and the offset.
        """
        return fit_calibration(differences, labels, earlier)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the method's tensors outside the adapter. They are saved and restored together with the weights."""
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore the method's tensors.

        Args:
            state: A result of `state_dict`, or an empty dict if the detector has no saved state.
        """


class StatefulMethod(Method):
    """A method that keeps tensors between tasks in `state`, which it must fill by the end of the first task."""

    @cached_property
    def state(self) -> dict[str, Tensor]:
        """The tensors that are saved with the adapter, by name."""
        return {}

    def before_task(self, lesson: Lesson) -> None:
        """Check that the state of the earlier tasks was loaded.

        Raises:
            CheckpointError: The detector was saved or published without its state.
        """
        if lesson.index > 0 and not self.state:
            raise CheckpointError(MISSING_STATE_MESSAGE)
        super().before_task(lesson)

    def state_dict(self) -> dict[str, Tensor]:
        return pack_state(self.state, _STATE_VERSION)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        tensors = unpack_state(state, _STATE_VERSION)
        self.state = {name: tensor.to(PartialState().device, copy=True) for name, tensor in tensors.items()}
