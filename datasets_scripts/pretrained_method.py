"""The pretrained detector's weights and statistics, chosen with benchmarks/pretrained_folds.py."""

from collections.abc import Callable
from dataclasses import replace

from rf_prompt_peft.features.examples import to_example
from rf_prompt_peft.memory import TaskStatistics
from rf_prompt_peft.methods import Lesson
from rf_prompt_peft.methods.memory import MemoryOnly

# The generator name of all of the pool's fakes.
POOL_GENERATOR = "neural_tts"
# A weight above 1 is equivalent to a lower ridge penalty. The pool's fakes are few, and the most like users' fakes.
CLIP_WEIGHT, POOL_FAKE_FACTOR = 3, 3
# The most directions that fit in 20 MB.
TRAIN_RANK = 640
# On the dev split, which is easy: this is the highest rate that keeps every cross-validated corpus under 10%.
MAX_FALSE_ALARM_RATE = 0.001


def get_clip_weight(generator: str) -> int:
    return CLIP_WEIGHT * (POOL_FAKE_FACTOR if generator == POOL_GENERATOR else 1)


class PretrainedMemory(MemoryOnly):
    def create_statistics(self) -> TaskStatistics:
        return TaskStatistics([], max_false_alarm_rate=MAX_FALSE_ALARM_RATE, max_train_rank=TRAIN_RANK)

    def learn(self, lesson: Lesson, train: Callable[[], object]) -> None:
        examples = [
            replace(example, weight=example.weight * get_clip_weight(example.generator))
            for example in map(to_example, lesson.task.train)
        ]
        super().learn(replace(lesson, task=replace(lesson.task, train=examples)), train)
