"""The affine map from logit differences to log-odds, whose decision threshold is 0."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rf_prompt_peft.labels import FAKE, REAL

# The minimum preserves the ranking of a head that separates nothing. A dev split above the maximum is usually too
# narrow to represent unseen speakers.
MIN_D_PRIME, MAX_D_PRIME = 0.1, 3.5
# With this many dev recordings in the smaller class, the log-odds are halved.
_HALF_EVIDENCE_RECORDINGS = 10
# The fraction of its d' that an earlier task is assumed to retain.
_RETAINED_FRACTION = 0.5
# The temperature of the threshold's kernel, in standard deviations.
_THRESHOLD_SOFTNESS = 0.25


class ScoreMoments(NamedTuple):
    real_mean: float
    fake_mean: float
    # Within the classes, pooled.
    std: float
    # The number of recordings of the smaller class.
    recording_count: int

    @property
    def d_prime(self) -> float:
        return (self.real_mean - self.fake_mean) / self.std

    def clamp_std(self) -> float:
        """Return `std`, raised so that abs(d') is what the number of recordings supports for unseen speakers."""
        return (
            max(self.std, abs(self.real_mean - self.fake_mean) / MAX_D_PRIME)
            / compute_evidence(self.recording_count) ** 0.5
        )


def compute_evidence(recording_count: int) -> float:
    """Return the factor, from 0 to 1, by which log-odds that were fitted on so few dev recordings are reduced."""
    return recording_count / (recording_count + _HALF_EVIDENCE_RECORDINGS)


def compute_class_moments(scores: np.ndarray, labels: np.ndarray) -> ScoreMoments:
    real, fake = (scores[labels == label].astype(np.float64) for label in (REAL, FAKE))
    std = float(np.sqrt((real.var() + fake.var()) / 2 + 1e-6))
    return ScoreMoments(float(real.mean()), float(fake.mean()), std, min(len(real), len(fake)))


def compute_d_prime(scores: np.ndarray, labels: np.ndarray) -> float:
    return compute_class_moments(scores, labels).d_prime


def fit_calibration(scores: np.ndarray, labels: np.ndarray, earlier: Sequence[float | None]) -> tuple[float, float]:
    """Return the scale and offset for dev scores, given the d' of each `earlier` task that they do not cover.

    The scale follows the mean d' over all tasks. A task whose d' is `None` gets that of the scores.
    """
    moments = compute_class_moments(scores, labels)
    d_primes = [moments.d_prime if value is None else value for value in (None, *earlier)]
    newest, *others = np.clip(d_primes, MIN_D_PRIME, MAX_D_PRIME).tolist()
    discount = (newest + _RETAINED_FRACTION * sum(others)) / len(d_primes) / newest
    scale = fit_gaussian_scale(moments)
    # Unlike the midpoint of the means, this threshold stays between the classes if one has several modes.
    threshold = _find_soft_equal_error_point(scores.astype(np.float64), labels, _THRESHOLD_SOFTNESS * moments.std)
    return discount * scale, -discount * scale * threshold


def _find_soft_equal_error_point(scores: np.ndarray, labels: np.ndarray, temperature: float) -> float:
    """Bisect for the threshold at which both classes have the same error rate, smoothed by a logistic kernel."""
    low, high = float(scores.min()), float(scores.max())
    for _ in range(50):
        margins = (scores - (threshold := (low + high) / 2)) / temperature
        false_alarms, misses = (
            np.logaddexp.reduce(-np.logaddexp(0, errors)) - np.log(len(errors))
            for errors in (margins[labels == REAL], -margins[labels == FAKE])
        )
        low, high = (low, threshold) if false_alarms > misses else (threshold, high)
    return threshold


def fit_gaussian_scale(moments: ScoreMoments) -> float:
    """Return the slope of the log-likelihood ratio of two Gaussians with equal variance."""
    std = moments.clamp_std()
    return max((moments.real_mean - moments.fake_mean) / std, MIN_D_PRIME) / std
