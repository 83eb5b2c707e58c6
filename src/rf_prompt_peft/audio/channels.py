"""Grouping of a recording's channels by the signal that they carry."""

from collections.abc import Iterable

import numpy as np
import torch

from rf_prompt_peft.audio.voice_activity import SpeechFilter

_FFT_SIZE = 512
# 300 to 4,000 Hz, the band that every speech channel has.
_SPEECH_BINS = slice(10, 128)
# Channels whose magnitude spectrograms correlate this much carry one signal, whatever their sign or delay.
_MIN_SPECTRAL_CORRELATION = 0.6
# A channel is distinct if more than this fraction of its blocks with speech correlate less.
_MAX_MISMATCH_FRACTION = 0.1
# Below this correlation of waveforms, adding a channel would comb-filter the signal or add only ambience.
_MIN_WAVEFORM_CORRELATION = 0.5


def compute_channel_mixes(blocks: Iterable[np.ndarray], channel_count: int) -> np.ndarray:
    """Return one row of mixing weights, (signal, channel), for each distinct signal in blocks of (frame, channel).

    A row averages the channels that match the signal's loudest channel, with their signs aligned.
    """
    energy, speech_counts = np.zeros((2, channel_count))
    waveform, mismatch_counts = np.zeros((2, channel_count, channel_count))
    for block in blocks:
        energy += block.var(axis=0, dtype=np.float64) * len(block)
        # Only speech is compared, because hold music on both channels would make a call look like one signal.
        positions = [SpeechFilter().push(samples, is_last=True)[1] for samples in block.T]
        speech = block[np.unique(np.concatenate(positions))].T.astype(np.float64)
        if speech.shape[1] > _FFT_SIZE:
            speech -= speech.mean(axis=1, keepdims=True)
            waveform += speech @ speech.T
            has_speech = np.array([len(indices) > 0 for indices in positions])
            speech_counts += has_speech
            mismatch_counts += has_speech & (_correlate_spectrograms(speech) < _MIN_SPECTRAL_CORRELATION)
    waveform_correlation = _normalize_covariance(waveform)

    mixes, is_free = [], np.ones(channel_count, bool)
    for loudest in np.lexsort((-energy, -waveform.diagonal())):
        if is_free[loudest]:
            is_member = is_free & (mismatch_counts[loudest] <= _MAX_MISMATCH_FRACTION * speech_counts)
            is_mixed = is_member & (np.abs(waveform_correlation[loudest]) >= _MIN_WAVEFORM_CORRELATION)
            # The first channel keeps its polarity.
            signs = np.sign(waveform_correlation[loudest]) * is_mixed
            mixes.append(signs * signs[is_mixed.argmax()] / is_mixed.sum())
            is_free &= ~is_member
    return np.array(mixes, np.float32)


def _correlate_spectrograms(signals: np.ndarray) -> np.ndarray:
    window = torch.hann_window(_FFT_SIZE, dtype=torch.float64)
    spectra = torch.stft(torch.from_numpy(signals), _FFT_SIZE, _FFT_SIZE, window=window, return_complex=True)
    magnitudes = spectra[:, _SPEECH_BINS].abs().numpy()
    deviations = (magnitudes - magnitudes.mean(axis=2, keepdims=True)).reshape(len(signals), -1)
    return _normalize_covariance(deviations @ deviations.T)


def _normalize_covariance(covariance: np.ndarray) -> np.ndarray:
    std = np.sqrt(covariance.diagonal()).clip(min=1e-30)
    correlation = covariance / np.outer(std, std)
    np.fill_diagonal(correlation, 1)
    return correlation
