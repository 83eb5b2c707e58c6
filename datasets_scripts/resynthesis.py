"""Vocoders and a neural codec that resynthesize real speech, with random settings for each clip."""

from functools import cache

import numpy as np
import pyworld
import soxr
import torch
from scipy import linalg, signal
from synthesis import SAMPLING_RATE, Audio
from transformers import MimiModel
from transformers.audio_utils import mel_filter_bank

MIMI, MIMI_REVISION = "kyutai/mimi", "89091b3e466eb6a9d11e537bf26b144f194978f7"
_FRAME_SECONDS = 0.005
_TOP_BAND_HERTZ = 7_500


@torch.inference_mode()
def resynthesize_mimi(audio: Audio, rng: np.random.Generator) -> Audio:
    """Encode and decode with Mimi, whose rate is 24 kHz. Other rates shift its artifacts, as in other codecs."""
    rate, quantizer_count = rng.choice([16_000, 16_000, 20_000, 24_000, 24_000]), int(rng.choice([6, 8, 16, 32, 32]))
    level = 10 ** (rng.uniform(-30, -18) / 20) / audio.std()
    inputs = torch.from_numpy(soxr.resample(audio * level, SAMPLING_RATE, rate)).float()
    decoded = _load_mimi()(inputs[None, None], num_quantizers=quantizer_count).audio_values
    spectrum = np.fft.rfft(soxr.resample(decoded[0, 0].double().numpy(), rate, SAMPLING_RATE) / level, len(audio))
    # The source's top band replaces the one that the codec and the resampler remove, which would give the label away.
    is_top_band = np.fft.rfftfreq(len(audio), 1 / SAMPLING_RATE) > _TOP_BAND_HERTZ
    return np.fft.irfft(np.where(is_top_band, np.fft.rfft(audio), spectrum), len(audio))


def resynthesize_world(audio: Audio, rng: np.random.Generator) -> Audio:
    """Analyze and synthesize with WORLD, from a mel-cepstral envelope for half of the clips."""
    f0, envelope, aperiodicity = pyworld.wav2world(audio, SAMPLING_RATE)
    if rng.random() < 0.5:
        cepstrum = pyworld.code_spectral_envelope(envelope, SAMPLING_RATE, int(rng.integers(24, 61)))
        envelope = pyworld.decode_spectral_envelope(cepstrum, SAMPLING_RATE, 2 * (envelope.shape[1] - 1))
    return pyworld.synthesize(f0, envelope, aperiodicity, SAMPLING_RATE)


def convert_voice(audio: Audio, rng: np.random.Generator) -> Audio:
    """Shift the pitch and formants with WORLD, and smooth the envelope over time as statistical conversion does."""
    f0, envelope, aperiodicity = pyworld.wav2world(audio, SAMPLING_RATE)
    shift, bins = rng.uniform(-1, 1), np.arange(envelope.shape[1])
    warped = np.log(envelope[:, np.minimum(bins / 1.15**shift, bins[-1]).round().astype(int)])
    kernel = signal.windows.hann(2 * int(rng.integers(1, 8)) + 1)[:, None]
    smoothed = np.exp(signal.fftconvolve(warped, kernel / kernel.sum(), "same", axes=0).clip(max=warped.max()))
    return pyworld.synthesize(f0 * 1.5**shift, np.ascontiguousarray(smoothed), aperiodicity, SAMPLING_RATE)


def resynthesize_griffin_lim(audio: Audio, rng: np.random.Generator) -> Audio:
    """Estimate the phase by fast Griffin-Lim, from a linear or a mel spectrogram."""
    size, mel_count = int(rng.choice([512, 768, 1024])), int(rng.choice([0, 80, 80, 128]))
    options = {"n_fft": size, "hop_length": size // 4, "window": torch.hann_window(size)}
    magnitude = torch.stft(torch.from_numpy(audio).float(), return_complex=True, **options).abs()
    if mel_count:
        filters = mel_filter_bank(size // 2 + 1, mel_count, 0, SAMPLING_RATE / 2, SAMPLING_RATE, mel_scale="slaney")
        magnitude = (torch.from_numpy(np.linalg.pinv(filters.T, 1e-3) @ filters.T).float() @ magnitude).clamp(min=0)
    phase = torch.from_numpy(np.exp(2j * np.pi * rng.random(magnitude.shape)).astype(np.complex64))
    previous = torch.zeros_like(phase)
    for _ in range(rng.integers(8, 48)):
        spectrum = torch.stft(torch.istft(magnitude * phase, **options), return_complex=True, **options)
        phase, previous = (spectrum - 0.49 * previous).sgn(), spectrum
    return torch.istft(magnitude * phase, **options).double().numpy()


def resynthesize_lpc(audio: Audio, rng: np.random.Generator) -> Audio:
    """Drive each frame's linear predictor with a mix of pulses and noise."""
    order, hop = int(rng.integers(14, 29)), int(_FRAME_SECONDS * SAMPLING_RATE)
    f0 = np.repeat(pyworld.dio(audio, SAMPLING_RATE, frame_period=1000 * _FRAME_SECONDS)[0], hop)
    pulses = np.diff(np.floor(np.cumsum(f0 / SAMPLING_RATE)), prepend=0) * np.sqrt(SAMPLING_RATE / f0.clip(min=1))
    excitation = pulses + rng.normal(size=len(f0)) * np.where(f0 > 0, rng.uniform(0, 0.5), 1)
    window = signal.windows.hann(5 * hop)
    padded = np.pad(signal.lfilter([1, -0.95], 1, audio), 3 * hop)
    state, frames = np.zeros(order), []
    for start in range(0, len(audio) - hop, hop):
        frame = padded[start + hop : start + 6 * hop] * window
        correlation = np.correlate(np.pad(frame, (0, order)), frame) / (window @ window)
        correlation[0] = 1.0001 * correlation[0] + 1e-12
        predictor = linalg.solve_toeplitz(correlation[:-1], correlation[1:])
        gain = np.sqrt(correlation[0] - predictor @ correlation[1:])
        output, state = signal.lfilter(1, np.r_[1, -predictor], gain * excitation[start : start + hop], zi=state)
        frames.append(output)
    return signal.lfilter([1], [1, -0.95], np.concatenate(frames))


@cache
def _load_mimi() -> MimiModel:
    return MimiModel.from_pretrained(MIMI, revision=MIMI_REVISION)
