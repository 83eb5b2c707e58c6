"""A custom method: regularize the head towards the mean of the earlier tasks' final heads.

rf-prompt train --dataset DIR --output_dir OUT --method examples/own_method.py:MeanAnchor
"""

from typing import Any

from torch import Tensor

from rf_prompt_peft.methods import Lesson, StatefulMethod


class MeanAnchor(StatefulMethod):
    # Only the head is trained, so the backbone runs once for each clip.
    prompts = "none"
    strength = 0.1

    def loss(self, model: Any, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        weights = dict(model.layer.head.named_parameters())
        drift = sum((weights[name] - mean).square().sum() for name, mean in self.state.items())
        return outputs.loss + self.strength * drift

    def after_task(self, lesson: Lesson) -> None:
        # `state` is saved with the adapter, and is restored when a run resumes or `learn` adds a task.
        for name, weight in lesson.model.layer.head.named_parameters():
            mean = self.state.get(name, 0)
            self.state[name] = mean + (weight.detach() - mean) / (lesson.index + 1)
