"""The supported encoder families: their common structure and their architectural differences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from rf_prompt_peft.errors import InvalidArgumentError


class Encoder(nn.Module):
    """The static type of a Transformer or Conformer stack. Its `Family` determines which of the modules exist."""

    config: PretrainedConfig
    layers: Sequence[Any]
    layer_norm: nn.LayerNorm
    pos_conv_embed: nn.Module
    embed_positions: nn.Module | None


class Backbone(PreTrainedModel):
    """The static type of a speech model without a task head."""

    feature_extractor: nn.Module
    feature_projection: nn.Module
    encoder: Any  # an `Encoder`, or the adapter layer that wraps it


@dataclass(frozen=True)
class Family:
    name: str
    # The input is filter-bank features instead of a waveform.
    uses_filter_banks: bool = False
    # The layers contain convolutions, and no positional convolution precedes them.
    is_conformer: bool = False
    # Each layer passes a relative position bias to the next.
    has_position_bias: bool = False
    # If false, the model ignores `do_stable_layer_norm`, although a checkpoint's config may set it.
    has_pre_norm_variant: bool = True
    # The first layer, counted from 1, that a new memory reads.
    memory_first_layer: int = 1

    @property
    def has_plain_attention(self) -> bool:
        """Whether prompts affect the frames only as keys and values, so that their outputs need not be computed."""
        return not (self.is_conformer or self.has_position_bias)


FAMILIES = {
    "wav2vec2": Family("wav2vec2 and XLS-R"),
    "hubert": Family("HuBERT"),
    "wavlm": Family("WavLM", has_position_bias=True),
    "wav2vec2-bert": Family(
        "W2V-BERT 2.0", uses_filter_banks=True, is_conformer=True, has_pre_norm_variant=False, memory_first_layer=3
    ),
    "wav2vec2-conformer": Family("Wav2Vec2-Conformer", is_conformer=True, has_pre_norm_variant=False),
    "data2vec-audio": Family("data2vec-audio", has_pre_norm_variant=False),
    "unispeech": Family("UniSpeech"),
    "unispeech-sat": Family("UniSpeech-SAT"),
}


def get_family(config: PretrainedConfig | None, model_name: str = "This model") -> Family:
    """Return the family of `config`, or raise `InvalidArgumentError` if it is unsupported."""
    model_type = getattr(config, "model_type", None)
    if model_type not in FAMILIES:
        kind = f"a '{model_type}' model" if model_type else "not a transformers model"
        supported = ", ".join(family.name for family in FAMILIES.values())
        raise InvalidArgumentError(f"{model_name} is {kind}, which RF-Prompt cannot adapt. Use one of: {supported}.")
    return FAMILIES[model_type]


def has_stable_layer_norm(config: PretrainedConfig) -> bool:
    """Return whether the encoder is a pre-norm Transformer, whose own LayerNorm follows the last layer."""
    return get_family(config).has_pre_norm_variant and config.do_stable_layer_norm
