"""Seeded properties of resampling, windowing and standardization."""

import numpy as np
import pytest

from rf_prompt_peft.audio import WINDOW_SAMPLES, Recording, standardize_window
from rf_prompt_peft.audio.decoding import stream_audio
from rf_prompt_peft.audio.windows import MIN_SAMPLES, WindowSplitter


@pytest.fixture(params=range(40))
def rng(request):
    return np.random.default_rng(request.param)


def test_windows_are_independent_of_block_sizes(rng):
    full_count, remainder = (
        rng.integers(4),
        rng.choice([0, 1, MIN_SAMPLES - 1, MIN_SAMPLES, WINDOW_SAMPLES - 1, rng.integers(WINDOW_SAMPLES)]),
    )
    samples = np.arange(full_count * WINDOW_SAMPLES + remainder, dtype=np.float32)
    blocks = np.split(samples, np.sort(rng.integers(len(samples) + 1, size=rng.integers(12))))
    # A single sample is constant, and thus silent.
    has_remainder_window = remainder >= (MIN_SAMPLES if full_count else 2)
    starts = [
        *range(0, full_count * WINDOW_SAMPLES, WINDOW_SAMPLES),
        *[max(len(samples) - WINDOW_SAMPLES, 0)] * int(has_remainder_window),
    ]
    splitter = WindowSplitter()
    windows = [window for block in blocks for window in splitter.push(block, 2 * block.astype(np.int64))]
    windows += splitter.push(samples[:0], np.empty(0, np.int64), is_last=True)
    for index, (start, window) in enumerate(zip(starts, windows, strict=True)):
        assert np.array_equal(window.samples, samples[start : start + WINDOW_SAMPLES])
        assert np.array_equal(window.positions, 2 * window.samples)
        assert window.overlap == index * WINDOW_SAMPLES - start


def test_standardization_repeats_samples_and_ignores_level(rng):
    samples = rng.normal(size=rng.integers(MIN_SAMPLES, 2 * WINDOW_SAMPLES))
    repeated = samples[np.arange(WINDOW_SAMPLES) % len(samples)]
    window = standardize_window((rng.uniform(0.1, 1) * samples + rng.uniform(-1, 1)).astype(np.float32))
    np.testing.assert_allclose(window, (repeated - repeated.mean()) / repeated.std(ddof=1), atol=1e-4)


def test_any_rate_and_channel_count_give_same_tone(rng):
    rate, seconds = int(np.exp(rng.uniform(np.log(1_000), np.log(200_000)))), rng.uniform(0.5, 6)
    gains = rng.uniform(0.1, 1, size=rng.integers(1, 4))
    frames = np.sin(2 * np.pi * 200 * np.arange(int(rate * seconds)) / rate)[:, None] * gains
    recording = Recording("tone", frames.T if rng.integers(2) else frames, rate)
    samples, first = (np.concatenate(list(stream_audio(recording, limit))) for limit in (None, WINDOW_SAMPLES))
    assert len(samples) == pytest.approx(len(frames) * 16_000 / rate, abs=1)
    tone = gains.mean() * np.sin(2 * np.pi * 200 * np.arange(len(samples)) / 16_000)
    np.testing.assert_allclose(samples[2_000:-2_000], tone[2_000:-2_000], atol=1e-3)
    np.testing.assert_allclose(first[:WINDOW_SAMPLES], samples[:WINDOW_SAMPLES], atol=1e-4)
