"""Aggregation of window scores over time into a recording's score and its suspect segments."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES
from rf_prompt_peft.audio.windows import MIN_SAMPLES, Window
from rf_prompt_peft.detection.result import Segment

# The duration of the interval in which a partial fake is searched for.
SPAN_SECONDS = 2 * WINDOW_SAMPLES / SAMPLE_RATE
# The weight of log(number of spans), the correction for multiple comparisons.
LENGTH_PENALTY = 0.5
_MAX_SUSPECT_GAP_SECONDS = 1.0


class ScoredWindow(NamedTuple):
    score: float
    # The intervals of the recording that the window covers, as (interval, 2) seconds.
    intervals: np.ndarray
    # The part of them that its score stands for, which the previous window does not cover.
    new_intervals: np.ndarray
    generator_scores: np.ndarray

    @classmethod
    def from_window(cls, window: Window, score: float, generator_scores: np.ndarray) -> Self:
        # A remainder below MIN_SAMPLES gets no window. For continuity, a longer one's weight starts from 0.
        start = window.overlap + window.overlap * (MIN_SAMPLES - 1) // (WINDOW_SAMPLES - MIN_SAMPLES)
        intervals = _find_intervals(window.positions), _find_intervals(window.positions[start:])
        return cls(score, *intervals, generator_scores)


def aggregate_window_scores(
    windows: Sequence[ScoredWindow], span_seconds: float = SPAN_SECONDS, length_penalty: float = LENGTH_PENALTY
) -> float:
    """Return the lower of the time-weighted mean score, and the lowest mean over a span plus the length penalty.

    Each second of speech counts once. Non-speech inside a span counts as the mean of the speech outside it.
    """
    intervals = np.concatenate([window.new_intervals for window in windows])
    scores = np.repeat([window.score for window in windows], [len(window.new_intervals) for window in windows])
    durations, edges = np.diff(intervals)[:, 0], intervals.ravel()
    span_starts = np.concatenate([edges, edges - span_seconds])

    def integrate_over_spans(amounts: np.ndarray) -> np.ndarray:
        cumulative = np.concatenate([[0], amounts.cumsum()]).repeat(2)[1:-1]
        return np.interp(span_starts + span_seconds, edges, cumulative) - np.interp(span_starts, edges, cumulative)

    mean = np.average(scores, weights=durations)
    inside_seconds, deviation = integrate_over_spans(durations), integrate_over_spans((scores - mean) * durations)
    # Where the speech outside is shorter than the span's gaps, it fills only a part of them.
    outside_seconds = np.maximum(durations.sum() - inside_seconds, 1e-9)
    filled_fraction = np.minimum((span_seconds - inside_seconds) / outside_seconds, 1)
    lowest = mean + np.min(deviation * (1 - filled_fraction)) / span_seconds
    return float(min(mean, lowest + length_penalty * np.log(max(durations.sum() / span_seconds, 1))))


def find_suspect_segments(windows: Sequence[ScoredWindow], threshold: float) -> tuple[Segment, ...]:
    """Return the runs of adjacent intervals that score as fake, each with its mean score."""
    runs: list[list[Segment]] = []
    fake_windows = (window for window in windows if window.score <= threshold)
    # Sorted, because the last window repeats intervals of the previous one.
    for segment in sorted(Segment(start, end, w.score) for w in fake_windows for start, end in w.intervals.tolist()):
        if not runs or segment.start - runs[-1][-1].end > _MAX_SUSPECT_GAP_SECONDS:
            runs.append([])
        runs[-1].append(segment)
    return tuple(Segment(run[0].start, run[-1].end, float(np.mean([part.score for part in run]))) for run in runs)


def find_closest_generator(windows: Sequence[ScoredWindow], threshold: float, names: Sequence[str]) -> str | None:
    """Return the generator with the highest mean score over the fake windows, if that score is above 0."""
    fake_scores = [window.generator_scores for window in windows if window.score <= threshold]
    if not names or not fake_scores:
        return None
    means = np.mean(fake_scores, axis=0)
    return names[means.argmax()] if means.max() > 0 else None


def _find_intervals(positions: np.ndarray) -> np.ndarray:
    breaks = np.flatnonzero(np.diff(positions) > 1)
    return np.stack([positions[np.r_[0, breaks + 1]], positions[np.r_[breaks, -1]] + 1], axis=1) / SAMPLE_RATE
