"""Speech that the voice activity detector accepts, assembled from the demo corpus's real clips."""

import functools
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import soundfile

SAMPLE_RATE = 16_000
_CORPUS_DIRECTORY = Path(find_spec("rf_prompt_peft").origin).parent / "demo_corpus" / "audio"
_CLIP_COUNT, _FRAME_SAMPLES = 48, 320
_SPEECH_RMS, _TONE_AMPLITUDE = 0.08, 0.1


@functools.cache
def _load_clip(index):
    """Return a clip without its pauses."""
    samples, rate = soundfile.read(sorted(_CORPUS_DIRECTORY.glob("en_*_real.ogg"))[index], dtype="float32")
    assert rate == SAMPLE_RATE
    frames = samples[: len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    levels = frames.std(axis=1)
    return frames[levels > 0.05 * levels.max()].ravel()


def create_speech(seconds, seed):
    """Return `seconds` of continuous 16 kHz float32 speech. `seed` is an integer or a tuple of integers."""
    generator = np.random.default_rng(seed)
    sample_count = round(seconds * SAMPLE_RATE)
    speech = np.empty(0, np.float32)
    while len(speech) < sample_count:
        clip = _load_clip(int(generator.integers(_CLIP_COUNT)))
        speech = np.concatenate([speech, clip[generator.integers(len(clip) // 2) :]])
    speech = speech[:sample_count]
    return np.clip(speech * (_SPEECH_RMS / speech.std()), -0.8, 0.8).astype(np.float32)


def create_labeled_speech(label, seed, seconds=1.0, pitch=3000):
    """Return speech, plus a sine tone of `pitch` Hz if `label` is 1 (fake)."""
    speech = create_speech(seconds, seed)
    tone = _TONE_AMPLITUDE * np.sin(2 * np.pi * pitch * np.arange(len(speech)) / SAMPLE_RATE)
    return (speech + label * tone).astype(np.float32)


def write_speech_clip(path, label, seed, seconds=1.0, pitch=3000):
    """Write the result of `create_labeled_speech` to `path`."""
    soundfile.write(path, create_labeled_speech(label, seed, seconds, pitch), SAMPLE_RATE)
