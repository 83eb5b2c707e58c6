"""The baselines that modify only the gradient of the head's last weight matrix: OWM, RAWM, RWM and RegO."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import gather, reduce
from torch import Tensor, nn

from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.methods.base import Lesson, StatefulMethod
from rf_prompt_peft.methods.baselines.regularization import LwF

_EPSILON = 1e-10


class StepBatch(NamedTuple):
    """All clips of one optimizer step, from every rank and every accumulated batch."""

    readouts: Tensor  # the inputs of the last layer
    logits: Tensor
    labels: Tensor


class LastLayerMethod(StatefulMethod):
    prompts = "none"

    def modify_gradient(self, gradient: Tensor, batch: StepBatch) -> Tensor:
        raise NotImplementedError

    def learn(self, lesson: Lesson, train: Callable[[], object]) -> None:
        self._batches: list[StepBatch] = []
        with get_classifier(lesson.model).register_forward_pre_hook(self._record_readouts):
            train()

    def loss(self, model: AdaptedModel, inputs: dict[str, Tensor], outputs: Any) -> Tensor:
        self._batches.append(StepBatch(self._readouts, outputs.logits.detach(), inputs["labels"]))
        return super().loss(model, inputs, outputs)

    def after_backward(self, model: AdaptedModel) -> None:
        batch = StepBatch(*(gather(torch.cat(tensors)) for tensors in zip(*self._batches, strict=True)))
        self._batches.clear()
        gradient = get_classifier(model).weight.grad
        assert gradient is not None
        gradient.copy_(self.modify_gradient(gradient, batch))

    def _record_readouts(self, _: nn.Module, inputs: tuple[Tensor]) -> None:
        self._readouts = inputs[0].detach()


def get_classifier(model: AdaptedModel) -> nn.Linear:
    return model.layer.get_component(AASIST).classifier


class OWM(LastLayerMethod):
    """From the second task on, projects the last layer's gradient orthogonally to that layer's earlier inputs.

    Attributes:
        alpha: The regularizer of the projector's update.
    """

    alpha = 1.0

    def before_task(self, lesson: Lesson) -> None:
        super().before_task(lesson)
        self.is_first_task = lesson.index == 0
        weight = get_classifier(lesson.model).weight
        self.state.setdefault("projector", torch.eye(weight.shape[1], dtype=torch.float64, device=weight.device))

    def modify_gradient(self, gradient: Tensor, batch: StepBatch) -> Tensor:
        if self.is_first_task:
            return gradient
        projector, readout = self.state["projector"], batch.readouts.double().mean(dim=0)
        gain = projector @ readout
        projector = _normalize_matrix(projector - gain.outer(gain) / (self.alpha + readout @ gain))
        self.state["projector"] = projector
        return gradient.double() @ self.compute_direction(projector, batch).T

    def compute_direction(self, projector: Tensor, batch: StepBatch) -> Tensor:
        return projector


class _OWMWithComplement(OWM):
    def compute_direction(self, projector: Tensor, batch: StepBatch) -> Tensor:
        return projector + self.compute_beta(batch) * compute_complement(projector)

    def compute_beta(self, batch: StepBatch) -> Tensor:
        raise NotImplementedError


class RAWM(LwF, _OWMWithComplement):
    """OWM plus the complement, weighted by the batch's ratio of real to fake clips, and LwF's distillation."""

    def compute_beta(self, batch: StepBatch) -> Tensor:
        return ((batch.labels == REAL).sum() + 1) / ((batch.labels == FAKE).sum() + 1)


class RWM(_OWMWithComplement):
    """OWM rotated towards the complement, by an angle that the batch's most confident clips determine."""

    def compute_beta(self, batch: StepBatch) -> Tensor:
        angles = batch.logits.double().gather(1, batch.labels[:, None])[:, 0].softmax(dim=0).arcsin()
        return (torch.pi / 4 + torch.where(batch.labels == REAL, angles, -angles).sum() / 2).tan().clamp(-100, 100)


def compute_complement(projector: Tensor) -> Tensor:
    """Return I - P (PᵀP + εI)⁻¹ Pᵀ at unit norm, solved in float32 as the authors do, so rounding decides its sign.

    With a positive β, the exact value would amplify the direction that P protects.
    """
    projector = projector.float()
    identity = torch.eye(len(projector), device=projector.device)
    solution = torch.linalg.solve_ex(projector.T @ projector + _EPSILON * identity, projector.T).result
    # In long runs, the rounded system is singular in a few steps. Those get a zero matrix, and so OWM's update.
    return _normalize_matrix(identity - projector @ solution).nan_to_num().double()


def _normalize_matrix(matrix: Tensor) -> Tensor:
    return matrix / matrix.norm().clamp(min=1e-12)


class RegO(LastLayerMethod):
    """Region-based optimization of the last layer.

    Weights that are important to real clips move parallel to the previous step's gradient, and weights that are
    important to fake clips move orthogonally to it.

    Attributes:
        quantile: The quantile of importance above which a weight is in a class's region.
        forgetting_threshold: The recency weight that a weight must exceed to stay in a region.
    """

    quantile = 0.75
    forgetting_threshold = 0.1

    def before_task(self, lesson: Lesson) -> None:
        super().before_task(lesson)
        weight = get_classifier(lesson.model).weight
        self.state.setdefault("last_gradient", torch.zeros_like(weight))
        # (task, class, *weight): whether the weight was important to that class in that task.
        masks = self.state.setdefault("masks", weight.new_zeros(0, 2, *weight.shape, dtype=torch.bool))
        recency = weight.new_tensor(compute_task_weights(len(masks)))
        is_retained = (recency[:, None, None] * masks.any(dim=1)).sum(dim=0) > self.forgetting_threshold
        self.real_region, self.fake_region = masks.any(dim=0) & is_retained

    def modify_gradient(self, gradient: Tensor, batch: StepBatch) -> Tensor:
        previous = self.state["last_gradient"]
        parallel = previous * (gradient * previous).sum() / previous.square().sum().clamp(min=1e-12)
        orthogonal = gradient - parallel
        mixed = orthogonal.lerp(parallel, (batch.labels == REAL).float().mean())
        self.state["last_gradient"] = torch.where(
            self.real_region, mixed.where(self.fake_region, parallel), orthogonal.where(self.fake_region, gradient)
        )
        return self.state["last_gradient"]

    def after_task(self, lesson: Lesson) -> None:
        model = lesson.model.eval()
        weight = get_classifier(model).weight
        # The masks are invariant to the scale, so `importance` is not divided by the clip count.
        importance = weight.new_zeros(2, *weight.shape)
        for batch in lesson.shuffled_batches():
            losses = F.cross_entropy(model(**batch).logits, batch["labels"], reduction="none")
            for label in batch["labels"].unique():
                class_losses = losses[batch["labels"] == label]
                (gradient,) = torch.autograd.grad(class_losses.mean(), weight, retain_graph=True)
                importance[label] += len(class_losses) * gradient.square()
        importance = reduce(importance, "sum")
        masks = importance > importance.flatten(1).quantile(self.quantile, dim=1)[:, None, None]
        self.state["masks"] = torch.cat([self.state["masks"], masks[None]])


def compute_task_weights(task_count: int) -> list[float]:
    """Return the recency weights uⁿ, ..., u², u of the finished tasks, oldest first. They sum to 1."""
    roots = np.roots([*[1] * task_count, -1])
    return [float(roots[np.isreal(roots)].real.max() ** power) for power in range(task_count, 0, -1)]
