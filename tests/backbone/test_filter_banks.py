import numpy as np
import pytest
import soxr
import torch
from torch.testing import assert_close
from transformers import SeamlessM4TFeatureExtractor

from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES, standardize_window
from rf_prompt_peft.backbone.filter_banks import compute_filter_banks


@pytest.fixture(scope="module")
def windows():
    """White noise, noise without energy above 4 kHz, and noise followed by digital silence."""
    noise = np.random.default_rng(0).normal(size=WINDOW_SAMPLES)
    signals = noise, soxr.resample(noise, 8000, SAMPLE_RATE), noise * (np.arange(WINDOW_SAMPLES) < 30_000)
    return np.stack([standardize_window(signal) for signal in signals])


@pytest.mark.parametrize("sample_count", [WINDOW_SAMPLES, 8_100])
def test_features_equal_transformers_extractor(windows, sample_count):
    windows = windows[:, :sample_count]
    expected = SeamlessM4TFeatureExtractor()(list(windows), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    assert_close(compute_filter_banks(torch.from_numpy(windows)), expected.input_features, atol=1e-4, rtol=0)


def test_features_ignore_autocast(windows):
    expected = compute_filter_banks(torch.from_numpy(windows))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compute_filter_banks(torch.from_numpy(windows)), expected, atol=0, rtol=0)
