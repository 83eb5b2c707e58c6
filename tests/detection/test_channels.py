"""Channels with one signal are scored once, and different signals separately."""

import subprocess

import numpy as np
import pytest
import soundfile
import torch
from detection.signals import ToneScorer, create_noise, create_tones
from speech import create_labeled_speech, create_speech

from rf_prompt_peft import Detector
from rf_prompt_peft.errors import InvalidArgumentError

# Each is one window long.
REAL, FAKE = create_speech(4, 0), create_labeled_speech(1, 1, seconds=4)


@pytest.fixture
def score_channels(tmp_path):
    def score_channels(*channels):
        """Return the result for a file with `channels`, and the number of scored windows."""
        soundfile.write(tmp_path / "a.wav", np.stack(channels, axis=1), 16_000, "FLOAT")
        scorer = ToneScorer()
        return Detector(scorer).score(tmp_path / "a.wav")[0], scorer.window_count

    return score_channels


@pytest.mark.parametrize("gains", [(1, 1), (1, -1), (-1, 1), (1, 0.1), (0.1, -1)])
def test_inverted_or_panned_stereo_equals_mono(score_channels, gains):
    result, window_count = score_channels(*(gain * FAKE for gain in gains))
    assert (result.verdict, result.channel, window_count) == ("fake", None, 1)
    assert result.score == pytest.approx(score_channels(FAKE)[0].score, abs=1e-3)


def test_inverted_channel_keeps_polarity_of_first(detector):
    stereo, mono = detector.score([np.stack([FAKE, -FAKE], axis=1), FAKE], sampling_rate=16_000)
    assert stereo.score == pytest.approx(mono.score, abs=1e-4) and stereo.score is not None


def test_inverted_channel_over_noise_is_scored(score_channels):
    noise = create_noise(4, dbfs=-50)
    result, window_count = score_channels(FAKE + noise, noise - FAKE)
    assert (result.verdict, window_count) == ("fake", 1)


@pytest.mark.parametrize("delay_samples", [3, 16, 160, 320])
def test_delayed_stereo_is_scored_once(score_channels, delay_samples):
    result, window_count = score_channels(REAL, 0.8 * np.roll(REAL, delay_samples))
    assert (result.verdict, window_count) == ("real", 1)


@pytest.mark.parametrize("crosstalk", [0, 0.03])
@pytest.mark.parametrize("fake_channel", [1, 2])
def test_two_party_call_names_more_suspect_channel(score_channels, fake_channel, crosstalk):
    quiet_fake = 0.25 * FAKE + crosstalk * REAL
    result, window_count = score_channels(*([quiet_fake, REAL] if fake_channel == 1 else [REAL, quiet_fake]))
    assert (result.verdict, result.channel, window_count) == ("fake", fake_channel, 2)
    assert result.score == pytest.approx(score_channels(quiet_fake)[0].score)


def test_party_that_speaks_late_is_scored(score_channels):
    result, _ = score_channels(create_speech(40, 2), np.pad(FAKE, (36 * 16_000, 0)))
    assert (result.verdict, result.channel) == ("fake", 2)
    assert [time for segment in result.suspect for time in segment[:2]] == pytest.approx([36, 40], abs=0.7)


def test_shared_hold_music_does_not_merge_two_parties(score_channels):
    music = 3 * create_tones(30, 440, 660) * (np.arange(30 * 16_000) % 8_000 < 4_000)
    result, _ = score_channels(np.concatenate([music, REAL]), np.concatenate([music, 0.25 * FAKE]))
    assert (result.verdict, result.channel) == ("fake", 2)


@pytest.mark.parametrize("other", [0 * REAL, create_noise(4)], ids=["silent", "loud noise"])
def test_channel_without_speech_is_not_scored(score_channels, other):
    result, window_count = score_channels(other, FAKE)
    assert (result.channel, window_count) == (2, 1) and result.score == pytest.approx(score_channels(FAKE)[0].score)


def test_surround_mix_is_scored_once(score_channels):
    front = [0.4 * REAL + create_noise(4, seed, dbfs=-45) for seed in (0, 1)]
    rear = [0.1 * np.roll(REAL, 200) + create_noise(4, 2, dbfs=-55), create_noise(4, 3, dbfs=-45)]
    result, window_count = score_channels(*front, REAL, create_tones(4, 40, 60), *rear)
    assert (result.verdict, result.channel, window_count) == ("real", None, 1)


@pytest.mark.parametrize("first", [REAL, -FAKE], ids=["call", "inverted"])
def test_pipe_channels_are_scored_separately(score_channels, tmp_path, first):
    expected, _ = score_channels(first, FAKE)
    scorer = ToneScorer()
    with subprocess.Popen(["cat", tmp_path / "a.wav"], stdout=subprocess.PIPE) as pipe:
        (result,) = Detector(scorer).score(f"/dev/fd/{pipe.stdout.fileno()}")
    assert (result.verdict, scorer.window_count) == ("fake", 2) and result.score == pytest.approx(expected.score)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    "rows", [[REAL, FAKE], [REAL, np.roll(REAL, 20)], [REAL] * 16], ids=["different", "similar spectra", "many"]
)
def test_batch_array_is_rejected(rows, convert):
    with pytest.raises(InvalidArgumentError, match=rf"could be {len(rows)} recordings or .* list\(array\)"):
        Detector(ToneScorer()).score(convert(np.stack(rows)), sampling_rate=16_000)


def test_unambiguous_arrays_are_scored():
    def get_outcomes(audio):
        return [
            (result.verdict, result.channel) for result in Detector(ToneScorer()).score(audio, sampling_rate=16_000)
        ]

    batch = np.stack([REAL, FAKE])
    assert get_outcomes(list(batch)) == [("real", None), ("fake", None)]
    assert get_outcomes(batch.T) == get_outcomes({"array": batch}) == [("fake", 2)]
    assert get_outcomes(FAKE[None]) == get_outcomes(np.stack([FAKE, 0.5 * FAKE])) == [("fake", None)]
