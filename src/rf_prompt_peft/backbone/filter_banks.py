"""W2V-BERT's input features: those of `SeamlessM4TFeatureExtractor`, as batched and exportable torch operations."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.audio_utils import mel_filter_bank, window_function

from rf_prompt_peft.audio import SAMPLE_RATE
from rf_prompt_peft.utils.devices import convert_to_float64

_FRAME_LENGTH, _HOP_LENGTH, _FFT_LENGTH = 400, 160, 512
_BIN_COUNT, _MEL_COUNT = _FFT_LENGTH // 2 + 1, 80
_PREEMPHASIS = 0.97
_MEL_FLOOR = 2.0**-23


def _create_spectrum_basis() -> Tensor:
    """Return the matrix from a frame to its spectrum, (sample, real bins then imaginary bins).

    Kaldi's 16-bit scale, DC removal, pre-emphasis, window and DFT are linear, so they are applied to the identity.
    """
    frames = 2**15 * (np.eye(_FRAME_LENGTH) - 1 / _FRAME_LENGTH)
    frames -= _PREEMPHASIS * np.hstack([frames[:, :1], frames[:, :-1]])
    spectra = np.fft.rfft(frames * window_function(_FRAME_LENGTH, "povey", periodic=False), _FFT_LENGTH)
    return torch.from_numpy(np.hstack([spectra.real, spectra.imag]))


_SPECTRUM_BASIS = _create_spectrum_basis()
_MEL_FILTERS = torch.from_numpy(
    mel_filter_bank(
        _BIN_COUNT, _MEL_COUNT, 20, SAMPLE_RATE // 2, SAMPLE_RATE, mel_scale="kaldi", triangularize_in_mel_space=True
    )
)


def compute_filter_banks(waveforms: Tensor) -> Tensor:
    """Map (batch, sample) to standardized log-mel energies in float32, (batch, frame pair, 160), on its device."""
    # In float32, rounding errors would exceed the energy of empty bands, such as those above 4 kHz in a phone call.
    frames = convert_to_float64(waveforms).unfold(1, _FRAME_LENGTH, _HOP_LENGTH)
    basis, filters = (matrix.to(frames.device, non_blocking=True) for matrix in (_SPECTRUM_BASIS, _MEL_FILTERS))
    real, imaginary = (frames.contiguous() @ basis).split(_BIN_COUNT, dim=2)
    energies = ((real * real + imaginary * imaginary) @ filters).clamp(min=_MEL_FLOOR).log()
    centered, frame_count = energies - energies.mean(dim=1, keepdim=True), frames.shape[1]
    features = centered / ((centered * centered).sum(dim=1, keepdim=True) / (frame_count - 1) + 1e-7).sqrt()
    return F.pad(features.float(), (0, 0, 0, frame_count % 2)).unflatten(1, (-1, 2)).flatten(2).to(waveforms.device)
