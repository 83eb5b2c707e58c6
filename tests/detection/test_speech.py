"""Only speech is scored, at its original times. `first_window` has no speech detection."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from detection.signals import ToneScorer, create_noise, create_tones
from speech import create_labeled_speech, create_speech

from rf_prompt_peft import Detector
from rf_prompt_peft.audio import WINDOW_SAMPLES, standardize_window
from rf_prompt_peft.audio.voice_activity import SpeechFilter

NON_SPEECH = {
    "room noise": lambda: create_noise(8, dbfs=-60),
    "loud noise": lambda: create_noise(8),
    "hum": lambda: create_tones(8, 50, 100, 150, 250) + create_noise(8, dbfs=-60),
    "ringback": lambda: np.tile(np.pad(create_tones(2, 440, 480), (0, 32_000)), 2),
    "melody": lambda: np.concatenate(
        [
            create_tones(0.5, pitch, 2 * pitch, 3 * pitch) * np.logspace(0, -1, 8_000)
            for pitch in (262, 330, 392, 523, 440, 349, 294, 247) * 2
        ]
    ),
}


def score_samples(samples, **options):
    return Detector(ToneScorer()).score(samples, sampling_rate=16_000, **options)[0]


@pytest.mark.parametrize("kind", NON_SPEECH)
def test_non_speech_gets_no_verdict(kind):
    scorer = ToneScorer()
    (result,) = Detector(scorer).score(NON_SPEECH[kind](), sampling_rate=16_000)
    assert (result.verdict, result.score, result.seconds, scorer.window_count) == ("no speech", None, 8, 0)
    assert "No speech was detected in <recording 0>" in result.reason


@pytest.mark.parametrize("kind", ["room noise", "ringback"])
@pytest.mark.parametrize("offset_seconds", [0, 3, 6], ids=["before", "between", "after"])
def test_non_speech_changes_neither_score_nor_times(kind, offset_seconds):
    fake = create_labeled_speech(1, 0, seconds=6)
    expected = score_samples(fake)
    result = score_samples(np.insert(fake, offset_seconds * 16_000, NON_SPEECH[kind]()))
    assert (result.verdict, result.seconds, len(result.windows)) == ("fake", 14, len(expected.windows))
    assert result.score == pytest.approx(expected.score, abs=0.5)
    expected_times = {0: [8, 14], 3: [0, 3, 11, 14], 6: [0, 6]}[offset_seconds]
    assert [time for segment in result.suspect for time in segment[:2]] == pytest.approx(expected_times, abs=0.7)


@pytest.mark.parametrize("gain", [10 ** (-40 / 20), 2**15], ids=["-62 dBFS", "16-bit range"])
def test_speech_is_detected_at_any_level(gain):
    speech = create_speech(6, 0)
    expected, result = score_samples(speech), score_samples(gain * speech)
    np.testing.assert_allclose(result.windows, expected.windows, atol=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_speech_filter_is_independent_of_block_sizes(seed):
    parts = 0.01 * create_speech(3, seed), create_noise(3, dbfs=-70), create_speech(2, seed), np.zeros(24_001)
    samples = np.concatenate([*parts, 0.02 * create_speech(2, 9)], dtype=np.float32)
    _, expected = SpeechFilter().push(samples, is_last=True)
    speech_filter = SpeechFilter()
    blocks = np.split(samples, np.sort(np.random.default_rng(seed).integers(len(samples), size=5 ** (seed + 1))))
    outputs = [*map(speech_filter.push, blocks), speech_filter.push(samples[:0], is_last=True)]
    speech, positions = map(np.concatenate, zip(*outputs, strict=True))
    assert np.array_equal(positions, expected) and np.array_equal(speech, samples[positions])
    assert 4 * 16_000 < len(positions) < 9 * 16_000


def test_speech_detection_keeps_torch_thread_count(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    assert score_samples(create_speech(1, 0)).verdict == "real" and torch.get_num_threads() == 3
    # The package sets the count only when it is first imported, which an earlier test could have done.
    assert "silero_vad" not in sys.modules


@pytest.mark.parametrize("seconds", [1, 9])
def test_first_window_is_start_of_channel_mean(seconds):
    frames = np.stack([create_noise(seconds, 0), create_noise(seconds, 1)], axis=1)
    frames[5 * 16_000 :, 0] = create_speech(seconds, 0)[5 * 16_000 :]
    batches = []

    class RecordingScorer:
        generator_names = ()

        def score_windows(self, windows):
            batches.append(windows)
            return np.float32([0.1]), np.empty((1, 0))

    (result,) = Detector(RecordingScorer()).score(frames, sampling_rate=16_000, first_window=True)
    np.testing.assert_array_equal(batches, [[standardize_window(frames.mean(axis=1))]])
    assert result.score == float(np.float32(0.1)) and result.channel is None
    assert result.windows == ((0, min(seconds, WINDOW_SAMPLES / 16_000), result.score),)


def test_first_window_ignores_later_speech():
    assert score_samples(np.pad(create_speech(2, 0), (WINDOW_SAMPLES, 0)), first_window=True).verdict == "silent"
