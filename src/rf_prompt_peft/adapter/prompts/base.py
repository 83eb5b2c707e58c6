"""The interface of all prompt kinds."""

from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.backbone.encoder import run_stem
from rf_prompt_peft.backbone.families import Encoder, Family


class PromptInputs(NamedTuple):
    """A batch after `Prompts.run_frozen`.

    Attributes:
        states: The frames, (batch, frame, hidden).
        query: One vector per clip for selecting prompts, (batch, hidden).
        mask: True for the frames that are not padding, (batch, frame).
        labels: The class indices, (batch,), if the caller passed them.
    """

    states: Tensor
    query: Tensor
    mask: Tensor | None = None
    labels: Tensor | None = None


class PromptedOutput(NamedTuple):
    """The last layer's frames, and the auxiliary loss that training adds to the cross-entropy."""

    frames: Tensor
    loss: Tensor | float = 0.0


class Prompts(nn.Module):
    """The base class of the trainable tensors that are injected into a frozen encoder.

    A subclass is constructed with `(config, encoder)` and implements `run_prompted`.

    Args:
        config: The adapter's config, with `num_layers` resolved.

    Attributes:
        caches_stem: Must be false if `run_frozen` is overridden. The other kinds share their cached features.
    """

    caches_stem: ClassVar[bool] = True

    def __init__(self, config: RFPromptConfig) -> None:
        super().__init__()
        assert config.num_layers is not None
        self.config, self.num_layers = config, config.num_layers

    @classmethod
    def supports_family(cls, family: Family) -> bool:
        """Return whether this kind can adapt `family`. The default suits prefixes, which require plain attention."""
        return family.has_plain_attention

    def run_frozen(self, encoder: Encoder, projected: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the part of the encoder that no trainable weight affects.

        Args:
            encoder: The backbone's encoder.
            projected: The feature projection's output, (batch, frame, hidden).
            mask: The frame mask, (batch, frame), if the batch is padded.

        Returns:
            The `states` and `query` of `PromptInputs`, which training caches.
        """
        return run_stem(encoder, projected, mask), compute_query(projected, mask)

    def run_prompted(self, encoder: Encoder, inputs: PromptInputs) -> PromptedOutput:
        """Run the rest of the encoder with the prompts, without its final LayerNorm.

        Args:
            encoder: The backbone's encoder.
            inputs: The result of `run_frozen`, with the batch's mask and labels.

        Returns:
            The frames, (batch, frame, hidden), and the auxiliary loss.
        """
        raise NotImplementedError

    def freeze_old_experts(self) -> None:
        """Freeze the parameters of finished tasks. It is called whenever peft makes the adapter trainable."""


def compute_query(projected: Tensor, mask: Tensor | None) -> Tensor:
    """Return q(x): the L2-normalized time mean of the feature projection's output."""
    frames = projected.detach().float()
    return F.normalize((frames if mask is None else frames * mask[..., None]).mean(dim=1), dim=-1)


def create_prefix_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-0.02, 0.02))
