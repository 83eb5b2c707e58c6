"""The built-in degradations, and seeded copies with built-in and user transforms."""

import numpy as np
import pytest
from scipy import signal
from speech import create_speech

from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.audio.degradations import DEGRADATIONS
from rf_prompt_peft.errors import InvalidArgumentError

SPEECH = create_speech(1.003, 0)
TRANSFORMS = """
import numpy as np

def negate(samples, rng):
    samples *= -1
    return samples

def add_offset(samples, rng):
    return samples + rng.uniform(1, 2)

def return_stereo(samples, rng):
    return np.stack([samples, samples])

def return_nan(samples, rng):
    return samples * np.nan

def return_none(samples, rng):
    pass
"""


def degrade_samples(name, samples, seed=0):
    return DEGRADATIONS[name](samples, np.random.default_rng(seed))


@pytest.fixture
def transform_path(tmp_path):
    (tmp_path / "transforms.py").write_text(TRANSFORMS)
    return tmp_path / "transforms.py"


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degradation_is_seeded_and_keeps_speech_aligned(name):
    samples = SPEECH.copy()
    copy = degrade_samples(name, samples)
    assert np.array_equal(samples, SPEECH) and copy.shape == SPEECH.shape
    assert np.array_equal(copy, degrade_samples(name, samples))
    assert any(not np.array_equal(copy, degrade_samples(name, samples, seed)) for seed in range(1, 8))
    correlation = signal.correlate(copy, SPEECH) / np.linalg.norm(copy) / np.linalg.norm(SPEECH)
    assert 0.3 < np.abs(correlation).max() < 0.99999 and abs(np.abs(correlation).argmax() - len(SPEECH) + 1) < 32


@pytest.mark.parametrize("samples", [SPEECH[:1], SPEECH[:2], SPEECH[:100], 0 * SPEECH], ids=[1, 2, 100, "silent"])
@pytest.mark.parametrize("name", DEGRADATIONS)
def test_degradation_accepts_short_and_silent_input(name, samples):
    copy = degrade_samples(name, samples)
    assert copy.shape == samples.shape and np.isfinite(copy).all()
    assert samples.any() or np.abs(copy).max() < 1e-3


def test_telephone_limits_the_band():
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000)
    frequencies, power = signal.welch(degrade_samples("telephone", noise), 16_000, nperseg=1_024)
    passband = power[(frequencies > 500) & (frequencies < 3_000)]
    assert power[(frequencies < 100) | (frequencies > 4_200)].max() < 0.01 * passband.min()


@pytest.mark.parametrize("gain", [1e-3, 1])
def test_noise_has_snr_relative_to_speech(gain):
    for seed in range(10):
        noise = degrade_samples("noise", gain * SPEECH, seed) - gain * SPEECH
        assert 10 <= 20 * np.log10(gain * SPEECH.std() / noise.std()) <= 30


def test_reverberation_adds_decaying_tail():
    response = degrade_samples("reverb", signal.unit_impulse(16_000, 100))
    early, late = (np.linalg.norm(response[start : start + 800]) for start in (101, 1_601))
    assert np.abs(response[:100]).max() < 1e-9 and response[100] == pytest.approx(1) and early > 2 * late > 1e-4


def test_rawboost_adds_harmonics():
    tone = np.sin(2 * np.pi * 500 * np.arange(16_000) / 16_000)
    spectrum = np.mean([np.abs(np.fft.rfft(degrade_samples("rawboost", tone, seed))) for seed in range(5)], axis=0)
    assert spectrum[1_000] > 5 * np.median(spectrum[900:1_100])


def test_copies_depend_on_seed_window_and_index():
    def create_copy(seed=0, digest="a1", index=1):
        return Augmentation(2, transforms=("noise",), seed=seed).degrade_samples(SPEECH, digest, index).tobytes()

    assert (
        len({create_copy(), create_copy(), create_copy(seed=1), create_copy(digest="a2"), create_copy(index=2)}) == 4
    )


@pytest.mark.parametrize("digest", ["0", "1", "2", "ffffffffffffffff"])
def test_copies_use_each_user_transform_once(transform_path, digest):
    augmentation = Augmentation(2, transforms=(f"{transform_path}:negate", f"{transform_path}:add_offset"))
    samples = SPEECH.copy()
    negated, shifted = sorted((augmentation.degrade_samples(samples, digest, index) for index in (1, 2)), key=np.mean)
    assert np.array_equal(samples, SPEECH) and np.array_equal(negated, -SPEECH) and (shifted - SPEECH).min() > 0.99


def test_digest_follows_transform_content_and_not_its_directory(transform_path, tmp_path_factory):
    digests = [Augmentation(1, transforms=(f"{transform_path}:negate",)).compute_digest()]
    for content in (TRANSFORMS, TRANSFORMS.replace("-1", "-2")):
        (path := tmp_path_factory.mktemp("moved") / transform_path.name).write_text(content)
        digests.append(Augmentation(1, transforms=(f"{path}:negate",)).compute_digest())
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("echo", "no transform 'echo'. Choose from: telephone"),
        ("absent.py:negate", "absent.py does not exist"),
        ("{}:absent", "has no function absent"),
        *((f"{{}}:return_{kind}", "one-dimensional array of finite floats") for kind in ("stereo", "nan", "none")),
    ],
)
def test_invalid_transform_raises(transform_path, name, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Augmentation(1, transforms=(name.format(transform_path),)).degrade_samples(SPEECH, "0", 1)
