"""Random degradations of 16 kHz speech. Each maps samples and a random generator to samples of the same length."""

import io
from collections.abc import Callable
from functools import partial, reduce

import av
import numpy as np
import soxr
from scipy import signal

from rf_prompt_peft.audio.decoding import SAMPLE_RATE, stream_audio
from rf_prompt_peft.audio.recording import Recording

_TELEPHONE_RATE = 8_000
# Shorter input is padded, because a codec may output no frame for it.
_MIN_CODEC_SAMPLES = 4_096


def apply_telephone(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Limit the band to 300-3,400 Hz, and encode with G.711."""
    band = signal.sosfilt(signal.butter(4, (300, 3_400), "bandpass", fs=SAMPLE_RATE, output="sos"), samples)
    return _transcode(band, "wav", str(rng.choice(["pcm_mulaw", "pcm_alaw"])), _TELEPHONE_RATE)


def apply_codec(
    container: str, codec: str, kilobit_rates: tuple[int, ...], samples: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    return _transcode(samples, container, codec, SAMPLE_RATE, 1000 * int(rng.choice(kilobit_rates)))


def add_noise(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise between white and brown, at an SNR of 10 to 30 dB."""
    frequencies = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE).clip(min=100)
    spectrum = np.fft.rfft(rng.normal(size=len(samples))) / frequencies ** rng.uniform(0, 1)
    return _mix_at_snr(samples, np.fft.irfft(spectrum, len(samples)), rng.uniform(10, 30))


def add_reverberation(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convolve with Polack's room model: an RT60 of 0.15 to 0.6 s, and a direct-to-reverberant ratio of 0 to 15 dB."""
    length = int(rng.uniform(0.15, 0.6) * SAMPLE_RATE)
    response = rng.normal(size=length) * np.logspace(0, -3, length)
    response *= 10 ** (-rng.uniform(0, 15) / 20) / np.linalg.norm(response)
    response[0] = 1
    return signal.fftconvolve(samples, response)[: len(samples)]


def apply_rawboost(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply RawBoost's convolutive, impulsive and stationary noise in series (Tak et al., ICASSP 2022)."""
    samples = _normalize_peak(samples)
    gains = 10 ** (np.r_[0, rng.uniform(-20, -5, size=4)] / 20)
    harmonics = [gain * _filter_randomly(samples**order, rng) for order, gain in enumerate(gains, 1)]
    samples = _normalize_peak(signal.detrend(np.sum(harmonics, axis=0), type="constant"))
    is_affected = rng.random(len(samples)) < rng.uniform(0, 0.1)
    samples = samples + 2 * samples * is_affected * rng.uniform(-1, 1, (2, len(samples))).prod(axis=0)
    return _mix_at_snr(samples, _filter_randomly(rng.normal(size=len(samples)), rng), rng.uniform(10, 40))


DEGRADATIONS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "telephone": apply_telephone,
    "opus": partial(apply_codec, "ogg", "libopus", (12, 16, 24, 32)),
    "mp3": partial(apply_codec, "mp3", "libmp3lame", (24, 32, 48, 64)),
    "aac": partial(apply_codec, "mp4", "aac", (24, 32, 48, 64)),
    "noise": add_noise,
    "reverb": add_reverberation,
    "rawboost": apply_rawboost,
}


def _transcode(samples: np.ndarray, container: str, codec: str, rate: int, bit_rate: int = 0) -> np.ndarray:
    padded = np.pad(samples, (0, max(_MIN_CODEC_SAMPLES - len(samples), 0)))
    resampled = _normalize_peak(soxr.resample(padded, SAMPLE_RATE, rate)).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(resampled[None], "fltp", "mono")
    frame.sample_rate, frame.pts = rate, 0
    with av.open(encoded := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono", bit_rate=bit_rate)
        output.mux([*stream.encode(frame), *stream.encode()])  # type: ignore[union-attr, arg-type]
    decoded = np.concatenate(list(stream_audio(Recording(codec, encoded.getvalue()))))
    return np.resize(decoded, len(samples))


def _filter_randomly(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply five notch filters of random center, width and order, normalized to a peak gain of 1."""
    notches = []
    for center, width, half_order in rng.uniform((20, 100, 5), (8_000, 1_000, 50), (5, 3)):
        band = np.clip([center - width / 2, center + width / 2], 1, SAMPLE_RATE / 2 - 1)
        notches.append(signal.firwin(2 * int(half_order) + 1, band, fs=SAMPLE_RATE))
    taps = reduce(np.convolve, notches)
    return signal.fftconvolve(samples, taps / np.abs(signal.freqz(taps)[1]).max(), "same")


def _mix_at_snr(samples: np.ndarray, noise: np.ndarray, snr_decibels: float) -> np.ndarray:
    return samples + noise * (samples.std() / max(noise.std(), 1e-30) * 10 ** (-snr_decibels / 20))


def _normalize_peak(samples: np.ndarray) -> np.ndarray:
    """Scale to half of full scale, which leaves a codec headroom."""
    return samples / (2 * max(np.abs(samples).max(), 1e-9))
