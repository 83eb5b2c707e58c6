"""Non-speech signals, and a scorer whose output shows which audio it received."""

import numpy as np

from rf_prompt_peft.audio import WINDOW_SAMPLES

_TONE_BIN = round(3_000 * WINDOW_SAMPLES / 16_000)


def create_noise(seconds, seed=0, dbfs=-20):
    return np.random.default_rng(seed).normal(0, 10 ** (dbfs / 20), round(seconds * 16_000)).astype(np.float32)


def create_tones(seconds, *pitches):
    time = np.arange(round(seconds * 16_000)) / 16_000
    return sum(0.2 / len(pitches) * np.sin(2 * np.pi * pitch * time) for pitch in pitches).astype(np.float32)


class ToneScorer:
    """Scores 3 for a window without the tone of `speech.create_labeled_speech`, and down to -9 for one with it."""

    generator_names = ()

    def __init__(self):
        self.window_count = 0

    def score_windows(self, windows):
        self.window_count += len(windows)
        power = np.abs(np.fft.rfft(windows)) ** 2
        fraction = power[:, _TONE_BIN - 40 : _TONE_BIN + 40].sum(axis=1) / power.sum(axis=1)
        return 3 - 40 * fraction.clip(max=0.3), np.ones((len(windows), len(self.generator_names)))
