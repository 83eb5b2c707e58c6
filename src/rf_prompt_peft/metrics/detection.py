"""The metrics of the ASVspoof 5 evaluation package. A higher score means real; labels are 0 (real) and 1 (fake)."""

import numpy as np
from numpy.typing import ArrayLike

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.labels import FAKE, REAL

# 0.95 * 1 / (0.05 * 10): a fake has prior 0.05, rejecting a real clip costs 1, and accepting a fake costs 10.
MISS_WEIGHT = 1.9


def equal_error_rate(scores: ArrayLike, labels: ArrayLike) -> float:
    """Compute the equal error rate (EER), without interpolation. Tied scores count against the detector.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.

    Returns:
        The EER as a fraction.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    return find_equal_error_point(scores, labels)[0]


def find_equal_error_point(scores: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """Find the operating point at which the miss and false alarm rates are closest.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.

    Returns:
        The EER as a fraction, and its threshold, which is the highest rejected score.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    miss_rates, false_alarm_rates, thresholds = compute_error_curve(scores, labels)
    index = np.argmin(np.abs(miss_rates - false_alarm_rates))
    return float(miss_rates[index] + false_alarm_rates[index]) / 2, float(thresholds[index])


def min_dcf(scores: ArrayLike, labels: ArrayLike) -> float:
    """Compute the minimum of the normalized detection cost function (minDCF) over all thresholds.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.

    Returns:
        The minimum of 1.9 * miss rate + false alarm rate.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    miss_rates, false_alarm_rates, _ = compute_error_curve(scores, labels)
    return float(np.min(MISS_WEIGHT * miss_rates + false_alarm_rates))


def act_dcf(scores: ArrayLike, labels: ArrayLike) -> float:
    """Compute the actual normalized detection cost (actDCF) of scores that are natural-log likelihood ratios.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.

    Returns:
        1.9 * miss rate + false alarm rate, at the Bayes threshold -ln 1.9.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    real, fake = _split_by_class(scores, labels)
    threshold = -np.log(MISS_WEIGHT)
    return float(MISS_WEIGHT * np.mean(real < threshold) + np.mean(fake >= threshold))


def cllr(scores: ArrayLike, labels: ArrayLike) -> float:
    """Compute the log-likelihood-ratio cost (Cllr) of scores that are natural-log likelihood ratios.

    Args:
        scores: One score per clip; higher means real.
        labels: 0 for real and 1 for fake.

    Returns:
        The cost in bits.

    Raises:
        InvalidArgumentError: The shapes differ, a score is not finite, a label is invalid, or a class is missing.
    """
    real, fake = _split_by_class(scores, labels)
    return float((np.logaddexp(0, -real).mean() + np.logaddexp(0, fake).mean()) / (2 * np.log(2)))


def rank_scores(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted scores, and the real and fake counts among the k lowest, for k from 0 to the clip count."""
    real, fake = _split_by_class(scores, labels)
    all_scores = np.concatenate([real, fake])
    # A stable sort puts real clips first among tied scores, as the official code does.
    order = np.argsort(all_scores, kind="stable")
    real_counts = np.concatenate([[0], np.cumsum(order < len(real))])
    return all_scores[order], real_counts, np.arange(len(real_counts)) - real_counts


def compute_error_curve(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the miss rates, the false alarm rates and their thresholds, in ascending threshold order."""
    sorted_scores, real_counts, fake_counts = rank_scores(scores, labels)
    thresholds = np.concatenate([[sorted_scores[0] - 0.001], sorted_scores])
    return real_counts / real_counts[-1], (fake_counts[-1] - fake_counts) / fake_counts[-1], thresholds


def _split_by_class(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    scores, labels = np.asarray(scores, dtype=np.float64), np.asarray(labels)
    if scores.ndim != 1 or scores.shape != labels.shape:
        raise InvalidArgumentError(f"Expected one score per label, found shapes {scores.shape} and {labels.shape}.")
    if not np.isfinite(scores).all():
        raise InvalidArgumentError(f"{np.sum(~np.isfinite(scores)):,} of {len(scores):,} scores are NaN or infinite.")
    real, fake = scores[labels == REAL], scores[labels == FAKE]
    if len(real) + len(fake) != len(scores):
        raise InvalidArgumentError(f"Labels must be 0 (real) or 1 (fake), found {np.unique(labels)[:5].tolist()}.")
    if not len(real) or not len(fake):
        raise InvalidArgumentError(f"Error rates need both classes, found {len(real):,} real and {len(fake):,} fake.")
    return real, fake
