"""The confidence interval of the EER."""

import numpy as np
from numpy.typing import ArrayLike

from rf_prompt_peft.metrics.detection import equal_error_rate, rank_scores


def eer_interval(scores: ArrayLike, labels: ArrayLike, resamples: int = 2000, seed: int = 0) -> tuple[float, float]:
    """Compute a 95% confidence interval of the EER that also holds for few clips and for an EER of 0.

    It is a Bayesian bootstrap with one more clip in each class, which has the worst possible score for the upper bound
    and the best for the lower. For a single error rate, that construction is the exact Clopper-Pearson interval. For
    large samples it converges to the percentile bootstrap.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.
        resamples: The number of bootstrap resamples.
        seed: The random seed.

    Returns:
        The lower and upper bound, as fractions.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    is_real = np.diff(rank_scores(scores, labels)[1]) > 0
    rng, eer = np.random.default_rng(seed), equal_error_rate(scores, labels)
    low = np.quantile(_sample_eers(np.r_[False, is_real, True], resamples, rng), 0.025)
    high = np.quantile(_sample_eers(np.r_[True, is_real, False], resamples, rng), 0.975)
    return float(np.clip(low, 0, eer)), float(np.clip(high, eer, 1))


def _sample_eers(is_real: np.ndarray, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Return the EERs of ranked clips under Dirichlet weights that sum to 1 in each class.

    An EER depends only on the clip at which the error rates cross, so no weight vector is materialized. That clip is
    found by bisection, sampling at each step the fraction of the remaining weight that is in the lower half.
    """
    cumulative = np.pad(np.cumsum([is_real, ~is_real], axis=1), [(0, 0), (1, 0)])  # (class, rank)
    low, high = np.zeros(resamples, dtype=int), np.full(resamples, len(is_real))
    rejected, remaining = np.zeros((2, resamples)), np.ones((2, resamples))
    while (is_active := high - low > 1).any():
        middle = (low + high) // 2
        lower, upper = rng.standard_gamma(np.diff([cumulative[:, rank] for rank in (low, middle, high)], axis=0))
        lower_weight = remaining * (lower / np.maximum(lower + upper, np.finfo(float).tiny))
        has_crossed = is_active & ((rejected + lower_weight).sum(axis=0) >= 1)  # miss >= false alarm
        low, high = np.where(has_crossed, low, middle), np.where(has_crossed, middle, high)
        rejected = np.where(has_crossed, rejected, rejected + lower_weight)
        remaining = np.where(has_crossed, lower_weight, remaining - lower_weight)
    # The crossing clip's own error rate steps over the other class's rate, which is therefore the EER.
    return np.where(is_real[low], 1 - rejected[1], rejected[0])
