"""The baselines that add a penalty on changes of the head: EWC and LwF."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import reduce
from torch import Tensor, nn

from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.methods.base import Lesson, Method, StatefulMethod


class EWC(StatefulMethod):
    """Online elastic weight consolidation: penalizes each head weight's drift by its importance to earlier tasks.

    Attributes:
        strength: The weight λ of the penalty.
    """

    prompts = "none"
    strength = 100.0

    def before_task(self, lesson: Lesson) -> None:
        super().before_task(lesson)
        self.anchor = _flatten_tensors(lesson.model.layer.get_component(AASIST).parameters()).detach()

    def loss(self, model: AdaptedModel, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        if not self.state:
            return outputs.loss
        drift = _flatten_tensors(model.layer.get_component(AASIST).parameters()) - self.anchor
        return outputs.loss + self.strength / 2 * (self.state["importance"] * drift.square()).sum()

    def after_task(self, lesson: Lesson) -> None:
        model = lesson.model.eval()
        parameters = list(model.layer.get_component(AASIST).parameters())
        squared_gradients, batch_count = torch.zeros_like(self.anchor), self.anchor.new_zeros(())
        for batch in lesson.shuffled_batches():
            squared_gradients += _flatten_tensors(torch.autograd.grad(model(**batch).loss, parameters)).square()
            batch_count += 1
        importance = reduce(squared_gradients, "sum") / reduce(batch_count, "sum")
        self.state["importance"] = self.state.get("importance", 0) + importance


def _flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


class LwF(Method):
    """Learning without forgetting: distills the previous task's head into the current one, on the new clips.

    Attributes:
        temperature: The softmax temperature of the distillation.
    """

    prompts = "none"
    temperature = 2.0
    teacher: nn.Module | None = None

    def before_task(self, lesson: Lesson) -> None:
        super().before_task(lesson)
        self.teacher = create_frozen_copy(lesson.model.layer.get_component(AASIST)) if lesson.index > 0 else None

    def loss(self, model: AdaptedModel, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        loss = super().loss(model, inputs, outputs)
        if self.teacher is None:
            return loss
        with torch.no_grad(), model.layer.autocast():
            teacher_logits = self.teacher(inputs["frozen_states"])
        student, teacher = ((logits / self.temperature).log_softmax(1) for logits in (outputs.logits, teacher_logits))
        return loss + self.temperature**2 * F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def create_frozen_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(module).eval().requires_grad_(False)
