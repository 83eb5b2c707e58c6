"""The module from audio windows to calibrated scores, shared by `Detector` and training."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rf_prompt_peft.adapter.forward import encode_windows
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.labels import FAKE, REAL


class CalibratedScorer(nn.Module):
    """An adapted model with its calibration. Scores are float32 log-odds, and higher means real."""

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        if not model.layer.has_detection_head:
            raise CheckpointError("This adapter uses its model's own task head. A Detector needs the AASIST head.")
        self.model = model

    @property
    def generator_names(self) -> Sequence[str]:
        return self.model.layer.config.generator_names or ()

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Map standardized windows, (batch, sample), to scores, (batch,), and generator scores, (batch, generator)."""
        frozen, memory = encode_windows(self.model.backbone, windows), self.model.layer.memory
        logits = self.model(**frozen).logits.float()
        generator_scores = logits[:, :0] if memory is None else memory.score_generators(frozen["statistics"])
        return self.calibrate((logits[:, REAL] - logits[:, FAKE]).cpu()), generator_scores.cpu()

    def calibrate(self, logit_differences: Tensor) -> Tensor:
        config = self.model.layer.config
        return (config.score_scale * logit_differences.double() + config.score_offset).float()

    @torch.inference_mode()
    def score_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Run `forward` on the array `windows`, as the `WindowScorer` protocol requires."""
        scores, generator_scores = self(torch.from_numpy(windows))
        return scores.numpy(), generator_scores.numpy()
