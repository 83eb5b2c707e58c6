"""The methods that fit the closed-form memory, alone or beside RF-Prompt."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import xxhash
from accelerate.utils import gather_object
from torch import Tensor

from rf_prompt_peft.adapter.config import PromptSettings, RFPromptConfig
from rf_prompt_peft.adapter.heads.memory import MemoryHead
from rf_prompt_peft.calibration import compute_class_moments, fit_gaussian_scale
from rf_prompt_peft.checkpoint.memory import get_feature_spec, read_memory_state, solve_memory
from rf_prompt_peft.checkpoint.method_state import MISSING_STATE_MESSAGE, pack_state, unpack_state
from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.features.examples import average_by_recording, group_by_recording, to_example
from rf_prompt_peft.memory import MemoryState, RidgeSolution, TaskStatistics
from rf_prompt_peft.memory.state import FORMAT_VERSION
from rf_prompt_peft.methods.base import Lesson, Method
from rf_prompt_peft.methods.rf_prompt import RFPrompt
from rf_prompt_peft.utils.distributed import get_local_shard

_FIT_BATCH_SIZE = 256
# The weight of the head's score relative to the memory's, both at unit standard deviation.
_HEAD_WEIGHT = 0.5


class _MemoryMethod(Method):
    min_training_clips = 3

    def __init__(self) -> None:
        # Kept packed, because a state of format 1 can be read only with the adapter's config and history.
        self._packed_state = pack_state({}, FORMAT_VERSION)

    def adapter_config(self, settings: PromptSettings) -> RFPromptConfig:
        return replace(super().adapter_config(settings), memory=True)

    def before_task(self, lesson: Lesson) -> None:
        layer, names = lesson.model.layer, list(lesson.earlier_task_names)
        state = read_memory_state(self._packed_state, layer.config, names, layer.get_component(MemoryHead).center)
        self._earlier_tasks = state.tasks
        super().before_task(lesson)

    def create_statistics(self) -> TaskStatistics:
        """Return the empty statistics, with their settings, in which a task is accumulated."""
        return TaskStatistics([])

    def fit_memory(self, lesson: Lesson) -> RidgeSolution:
        """Add the task's statistics to the state, and set the model's memory to the solution for all tasks."""
        layer, statistics = lesson.model.layer, _compute_statistics(lesson, self.create_statistics)
        state = MemoryState(get_feature_spec(layer.config), [*self._earlier_tasks, statistics])
        buffers, solution = solve_memory(state, layer.config)
        layer.get_component(MemoryHead).set_buffers(buffers)
        self._packed_state = pack_state(state.to_tensors(), FORMAT_VERSION)
        return solution

    def state_dict(self) -> dict[str, Tensor]:
        return self._packed_state

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if not state:
            raise CheckpointError(MISSING_STATE_MESSAGE)
        unpack_state(state, FORMAT_VERSION)
        self._packed_state = state


class MemoryOnly(_MemoryMethod):
    """The memory alone: one forward pass per task, and no gradients."""

    requires_both_classes = False
    solution: RidgeSolution

    def adapter_config(self, settings: PromptSettings) -> RFPromptConfig:
        return replace(super().adapter_config(settings), prompts="none", head="none")

    def learn(self, lesson: Lesson, train: Callable[[], object]) -> None:
        self.solution = self.fit_memory(lesson)

    def calibration(self, *_: object) -> tuple[float, float]:
        """Use the dev statistics, which cover every task."""
        return fit_gaussian_scale(self.solution.dev_moments), 0.0


class RFPromptMemory(_MemoryMethod, RFPrompt):
    """RF-Prompt, trained as usual, ensembled with a memory on the unprompted layers."""

    def before_task(self, lesson: Lesson) -> None:
        super().before_task(lesson)
        # The best epoch is selected on the head's scores alone.
        lesson.model.layer.get_component(MemoryHead).reset_weights()

    @torch.no_grad()
    def after_task(self, lesson: Lesson) -> None:
        head_moments = compute_class_moments(*average_by_recording(lesson.task.dev, lesson.score(lesson.task.dev)))
        head_weight = _HEAD_WEIGHT * self.fit_memory(lesson).dev_moments.clamp_std() / head_moments.clamp_std()
        # A head that ranks the dev split's fakes above its real clips could only overrule a correct memory.
        lesson.model.layer.get_component(MemoryHead).head_weight.fill_(head_weight if head_moments.d_prime > 0 else 0)


def _compute_statistics(lesson: Lesson, create_statistics: Callable[[], TaskStatistics]) -> TaskStatistics:
    """Each rank accumulates its shard of the distinct examples, and all ranks add up the results."""
    task, local = lesson.task, create_statistics()
    for clips, is_dev in ((task.train, False), (task.dev, True)):
        _accumulate_examples(local, lesson, get_local_shard(group_by_recording(clips)), is_dev)
    windows = {f"{clip.label}{lesson.features.keys.get_window_digest(clip)}" for clip in (*task.train, *task.dev)}
    digest = xxhash.xxh3_128_hexdigest("".join(sorted(windows)).encode())
    statistics = replace(create_statistics(), names=[task.name], digest=digest)
    for part in gather_object([local]):
        statistics += part
    statistics.compress()
    recordings = {(clip.label, clip.dataset, clip.utt_id) for clip in task.dev}
    statistics.dev_recording_counts = Counter(label for label, *_ in recordings)
    return statistics


def _accumulate_examples(statistics: TaskStatistics, lesson: Lesson, clips: Sequence[Clip], is_dev: bool) -> None:
    rows = (row for batch in lesson.features.batches(clips, "Fitting") for row in batch["statistics"].cpu())
    for start in range(0, len(clips), _FIT_BATCH_SIZE):
        examples = [to_example(clip) for clip in clips[start : start + _FIT_BATCH_SIZE]]
        features = torch.empty(len(examples), *lesson.model.layer.get_component(MemoryHead).weight.shape)
        for row in features:
            row.copy_(next(rows))
        labels, weights = torch.tensor([e.label for e in examples]), torch.tensor([e.weight for e in examples])
        generators = [] if is_dev else [example.generator or lesson.task.name for example in examples]
        statistics.partial_fit(features, labels, weights, generators, is_dev)
