"""Seeded properties of score aggregation over time."""

import numpy as np
import pytest

from rf_prompt_peft.audio import WINDOW_SAMPLES
from rf_prompt_peft.audio.windows import MIN_SAMPLES, WindowSplitter
from rf_prompt_peft.detection.aggregation import ScoredWindow, aggregate_window_scores, find_suspect_segments

WINDOW_SECONDS = WINDOW_SAMPLES / 16_000


@pytest.fixture(params=range(40))
def rng(request):
    return np.random.default_rng(request.param)


def create_windows(scores, gap_seconds=0.0, seconds=WINDOW_SECONDS):
    """Return consecutive windows. `gap_seconds` is the non-speech before each."""
    ends = np.cumsum(np.broadcast_to(gap_seconds, len(scores)) + seconds)
    intervals = np.stack([np.maximum(ends - seconds, np.r_[0, ends[:-1]]), ends], axis=1)[:, None]
    return [ScoredWindow(score, part, part, np.empty(0)) for score, part in zip(scores, intervals, strict=True)]


def split_windows(positions, scores):
    """Return the windows of the speech samples at `positions`, with the first of `scores`."""
    windows = WindowSplitter().push(np.float32(positions % 2), positions, is_last=True)
    return [
        ScoredWindow.from_window(window, score, np.empty(0)) for window, score in zip(windows, scores, strict=False)
    ]


def aggregate_scores(scores, gap_seconds=0.0):
    return aggregate_window_scores(create_windows(scores, gap_seconds))


def test_aggregation_ignores_single_outlier_window():
    assert aggregate_scores([3] * 40 + [-3] + [3] * 34) > 0 > aggregate_scores([-0.5] * 75)
    assert aggregate_scores([1.25]) == pytest.approx(1.25)


@pytest.mark.parametrize("index", [0, 30, 73])
def test_splice_is_detected_at_any_position(index):
    assert aggregate_scores(np.insert(np.full(73, 4.0), index, [-8, -8])) < 0


def test_aggregation_is_monotonic(rng):
    scores = rng.normal(rng.uniform(-3, 3), 4, size=rng.integers(1, 80))
    gaps = rng.exponential(5, size=len(scores)) * (rng.random(len(scores)) < 0.3)
    lowered = scores - rng.exponential(size=len(scores)) * (rng.random(len(scores)) < 0.2)
    aggregate = aggregate_scores(scores, gaps)
    assert scores.min() - 1e-6 <= aggregate <= scores.mean() + 1e-6
    assert aggregate_scores(lowered, gaps) <= aggregate + 1e-6
    # Time reversal, and non-speech before the speech, have no effect.
    assert aggregate_scores(scores[::-1], np.r_[60, gaps[:0:-1]]) == pytest.approx(aggregate, abs=1e-5)


def test_anomalies_across_silence_are_not_adjacent():
    scores, gaps = np.r_[[4] * 20, -4, -4, [4] * 20], np.zeros(42)
    adjacent = aggregate_scores(scores, gaps)
    gaps[21] = 60
    distant = aggregate_scores(np.r_[[4] * 10, -4, [4] * 20, -4, [4] * 10])
    assert aggregate_scores(scores, gaps) == pytest.approx(distant, abs=0.3) and adjacent < distant - 1


def test_overlapping_last_window_counts_anomaly_once():
    scores = [4] * 10 + [-8, -8]
    single, overlapping, double = (
        aggregate_window_scores(split_windows(np.arange(11 * WINDOW_SAMPLES + remainder), scores))
        for remainder in (0, MIN_SAMPLES + 800, WINDOW_SAMPLES)
    )
    assert 0 <= single - overlapping < 0.1 * (single - double)


@pytest.mark.parametrize("full_count", [1, 5])
@pytest.mark.parametrize("remainder", [0, MIN_SAMPLES - 1, MIN_SAMPLES, WINDOW_SAMPLES - 1])
def test_one_more_sample_causes_no_jump(full_count, remainder):
    sample_count, scores = full_count * WINDOW_SAMPLES + remainder, [4] * full_count + [-10]
    before, after = (aggregate_window_scores(split_windows(np.arange(sample_count + n), scores)) for n in (0, 1))
    assert after == pytest.approx(before, abs=0.01)


def test_suspect_segments_are_runs_of_fake_windows(rng):
    scores, threshold = rng.normal(size=30), rng.normal()
    windows = create_windows(scores, gap_seconds=5.0 * (rng.random(30) < 0.2), seconds=5)
    segments = find_suspect_segments(windows, threshold)
    fakes = {window.intervals[0, 0]: window.score for window in windows if window.score <= threshold}
    assert [second for start, end, _ in segments for second in np.arange(start, end, 5)] == list(fakes)
    for start, end, score in segments:
        assert end not in fakes and score == pytest.approx(np.mean([fakes[s] for s in np.arange(start, end, 5)]))


def test_suspect_segments_of_overlapping_window_exclude_silence():
    windows = split_windows(np.r_[: 3 * 16_000, 60 * 16_000 : 62 * 16_000], [-1, -3])
    assert find_suspect_segments(windows, 0) == ((0, 3, -2), (60, 62, -2))
