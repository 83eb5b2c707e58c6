"""The stages from audio windows to the encoder's input."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers
from torch import Tensor

from rf_prompt_peft.backbone.families import Backbone, get_family
from rf_prompt_peft.backbone.filter_banks import compute_filter_banks


def model_inputs(config: transformers.PretrainedConfig, windows: Sequence[np.ndarray]) -> Tensor:
    """Batch audio windows in the format that a backbone takes.

    Args:
        config: The backbone's config, `model.config`.
        windows: Standardized 16 kHz windows of equal length, as `read_window` returns them.

    Returns:
        Waveforms, (batch, sample), or for W2V-BERT filter-bank features, (batch, frame, feature).

    Raises:
        InvalidArgumentError: The backbone's family is unsupported.
    """
    return prepare_inputs(config, torch.from_numpy(np.stack(windows)))


def prepare_inputs(config: transformers.PretrainedConfig, windows: Tensor) -> Tensor:
    """Convert standardized `windows`, (batch, sample), to the backbone's inputs on the same device."""
    return compute_filter_banks(windows) if get_family(config).uses_filter_banks else windows


def project_features(backbone: Backbone, inputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """Return the feature projection's output, (batch, frame, hidden), and `mask` converted to a frame mask."""
    features = inputs
    if not get_family(backbone.config).uses_filter_banks:
        features = backbone.feature_extractor(inputs).mT.contiguous()
        if mask is not None:
            lengths = mask.sum(dim=1, keepdim=True)
            for kernel, stride in zip(backbone.config.conv_kernel, backbone.config.conv_stride, strict=True):
                lengths = (lengths - kernel) // stride + 1
            mask = torch.arange(features.shape[1], device=features.device) < lengths
    projected = backbone.feature_projection(features)
    return projected[0] if isinstance(projected, tuple) else projected, mask
