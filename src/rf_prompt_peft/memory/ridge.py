"""One ridge regression per layer. The layers' ensemble weights and the threshold come from the dev statistics."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from rf_prompt_peft.calibration import MAX_D_PRIME, MIN_D_PRIME, ScoreMoments, compute_evidence
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.memory.task_statistics import Block, TaskStatistics, compute_mean, list_blocks

# Relative to an example's squared norm after standardization. Selecting it on a small dev split did worse.
PENALTY = 0.3
# Dead units have zero variance, and amplifying their rounding errors would break the Cholesky factorization.
_MIN_STD = 1e-4
# Each layer's ensemble weight is proportional to this power of its d' on the dev split.
_D_PRIME_EXPONENT = 4


@dataclass(frozen=True)
class RidgeSolution:
    """The linear score sum((x - center) * weight) + bias, whose threshold is 0, and its moments on the dev split."""

    center: Tensor
    weight: Tensor
    bias: float
    dev_moments: ScoreMoments

    def predict(self, features: Tensor) -> Tensor:
        return ((features - self.center) * self.weight).sum(dim=(1, 2)) + self.bias


def solve_ridge(tasks: Sequence[TaskStatistics]) -> RidgeSolution:
    """Regress +1 for real and -1 for fake on all tasks. Their order does not change the result by a single bit."""
    train, dev = list_blocks(tasks, "train"), list_blocks(tasks, "dev")
    center = compute_mean(train)
    target = sum((1 - 2 * block.label) * block.count * (block.moments.mean - center) for block in train)
    weight = solve_normal_equations(train, torch.as_tensor(target)[None], PENALTY)[0]
    recording_count = min(sum(task.dev_recording_counts[label] for task in tasks) for label in (REAL, FAKE))
    rates = [task.max_false_alarm_rate for task in tasks if task.max_false_alarm_rate]
    return _ensemble_layers(dev, center, weight, recording_count, min(rates, default=None))


def solve_normal_equations(blocks: Sequence[Block], targets: Tensor, penalty: float) -> Tensor:
    """Solve each layer's ridge regression on standardized features.

    Args:
        blocks: The training examples.
        targets: For each regression, the sum of its target times the centered features, (target, layer, feature).
        penalty: Relative to the feature count.

    Returns:
        Weights on the raw features, (target, layer, feature).
    """
    center, count = compute_mean(blocks), sum(block.count for block in blocks)
    weights = torch.empty_like(targets)
    for layer, layer_center in enumerate(center):
        offsets = torch.stack([block.count**0.5 * (block.moments.mean[layer] - layer_center) for block in blocks])
        diagonal = offsets.square().sum(dim=0) + sum(b.weight * b.moments.scale[layer].double() ** 2 for b in blocks)
        std = (diagonal / count).clamp(min=_MIN_STD**2).sqrt()
        scatter = (offsets / std).T @ (offsets / std)
        for block in blocks:
            rows = block.moments.compute_rows(layer) / std
            scatter.addmm_(rows.T, rows, alpha=block.weight)
        # The maximum keeps the matrix positive definite where rounding has enlarged the directions.
        scatter.diagonal().copy_(torch.maximum(diagonal / std**2, scatter.diagonal()) + penalty * len(std))
        weights[:, layer] = torch.cholesky_solve((targets[:, layer] / std).T, torch.linalg.cholesky(scatter)).T / std
    return weights


def _ensemble_layers(
    dev: Sequence[Block], center: Tensor, weight: Tensor, recording_count: int, max_false_alarm_rate: float | None
) -> RidgeSolution:
    class_means = [compute_mean([block for block in dev if block.label == label]) for label in (REAL, FAKE)]
    means = ((torch.stack(class_means) - center) * weight).sum(dim=2)
    counts = [sum(block.count for block in dev if block.label == label) for label in (REAL, FAKE)]
    rows = [_compute_deviations(dev, label, class_means[label], weight) for label in (REAL, FAKE)]
    pooled_rows = torch.cat(rows) / max(sum(counts) - 2, 1) ** 0.5

    d_primes = ((means[REAL] - means[FAKE]) / _compute_norm(pooled_rows)).clamp(MIN_D_PRIME, MAX_D_PRIME)
    layer_weights = d_primes**_D_PRIME_EXPONENT / (d_primes**_D_PRIME_EXPONENT).sum()
    real_mean, fake_mean = (means @ layer_weights).tolist()
    real_std, fake_std = (
        float(_compute_norm(rows[label] @ layer_weights)) / counts[label] ** 0.5 for label in (REAL, FAKE)
    )
    # The equal-error point of two Gaussians. With few recordings, it moves toward the midpoint of the means.
    fraction = 0.5 + compute_evidence(recording_count) * (fake_std / (real_std + fake_std) - 0.5)
    threshold, std = fake_mean + fraction * (real_mean - fake_mean), float(_compute_norm(pooled_rows @ layer_weights))
    if max_false_alarm_rate:
        threshold = min(threshold, NormalDist(real_mean, real_std).inv_cdf(max_false_alarm_rate))
    moments = ScoreMoments(real_mean - threshold, fake_mean - threshold, std, recording_count)
    return RidgeSolution(center, layer_weights[:, None] * weight, -threshold, moments)


def _compute_deviations(blocks: Sequence[Block], label: int, mean: Tensor, weight: Tensor) -> Tensor:
    """Return rows, (row, layer), with the same sums of squares and products as one class's centered layer scores."""
    rows = []
    for block in blocks:
        if block.label == label:
            rows.append(block.count**0.5 * ((block.moments.mean - mean) * weight).sum(dim=1)[None])
            rows.append(block.weight**0.5 * torch.einsum("lrf,lf->rl", block.moments.compute_rows(), weight.float()))
    return torch.cat(rows)


def _compute_norm(rows: Tensor) -> Tensor:
    return (rows.square().sum(dim=0) + 1e-6).sqrt()
