"""The adapter's configuration."""

import enum
import json
import logging
import math
import shutil
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from rf_prompt_peft.backbone.pooling import PoolingKind
from rf_prompt_peft.errors import InvalidArgumentError, check_format_version
from rf_prompt_peft.utils.fields import option, switch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
_DEFAULT_MEMORY_LAYERS = 5

PromptKind = Literal["rf_prompt", "none", "oiso_prompt", "single_prompt", "ka_prompt", "smope", "lora"]

_MIN_VALUES = {
    **dict.fromkeys(["num_real_tokens", "real_loss_weight", "orthogonality_loss_weight", "init_scale"], 0),
    **dict.fromkeys(["num_layers", "num_fake_tokens", "real_loss_layers", "orthogonality_loss_layers"], 1),
    **dict.fromkeys(["memory_first_layer", "lora_rank", "lora_alpha"], 1),
}


class RFPromptType(enum.StrEnum):
    RF_PROMPT = "RF_PROMPT"


@dataclass
class PromptSettings:
    """The hyperparameters that the paper ablates. The defaults are its main setting."""

    num_layers: int | None = option(None, "Use only the first N backbone layers. Default: all; 5 for a memory alone.")
    num_real_tokens: int = option(5, "Tokens per layer in the shared real prompt (Figure 9).")
    num_fake_tokens: int = option(5, "Tokens per layer in each fake expert (Figure 9).")
    prompt_dropout: float = option(0.1, "Dropout on the prompt tokens after fusion.")
    routing: Literal["soft", "uniform"] = option("soft", "Weight the experts by Eq. 5, or equally (Table 3).")
    routing_temperature: float = option(0.1, "The temperature of Eq. 5.")
    real_loss_weight: float = option(1.0, "Weight of the real prompt's anchor loss, Eq. 2; 0 disables it (Table 3).")
    real_loss_layers: int | None = option(None, "Anchor only the first K layers (Figure 5). Default: all.")
    orthogonality_loss_weight: float = option(0.1, "Weight of the orthogonality loss, Eq. 4; 0 disables it (Table 3).")
    orthogonality_loss_layers: int | None = option(None, "Apply Eq. 4 to the first K layers (Figure 5). Default: all.")
    inherit_expert: bool = option(
        True, "Initialize a new expert from its parent. If false it is random, and Eq. 4 acts on all of it (Table 9)."
    )
    orthogonal_init: bool = option(True, "Make a new expert's initial residual orthogonal to old experts (Table 3).")
    init_scale: float = option(0.1, "Norm of a new expert's initial residual, relative to the parent's token.")
    final_layer_norm: bool | None = switch("Apply the encoder's final LayerNorm. Default: true, except for RF-Prompt.")
    real_loss: Literal["anchor", "distillation"] = option("anchor", "The real prompt's loss: Eq. 2, or SPD.")
    memory_first_layer: int | None = option(None, "The first layer that a memory reads. Default: 1; 3 for W2V-BERT.")
    normalize_prompts: bool = option(
        False, "In a post-norm Transformer, apply to each layer's prompts the LayerNorm that produced its frames."
    )
    lora_rank: int = option(8, "The rank of the method lora.")
    lora_alpha: int = option(8, "The method lora scales its update by lora_alpha / lora_rank.")

    def validate(self) -> None:
        """Raise `InvalidArgumentError` if a field is out of range or is not one of its choices."""
        for name, field in self.__dataclass_fields__.items():
            value, choices = getattr(self, name), typing.get_args(field.type)
            if name in _MIN_VALUES and value is not None and not _MIN_VALUES[name] <= value < math.inf:
                raise InvalidArgumentError(f"`{name}` is {value}; it must be at least {_MIN_VALUES[name]}.")
            if typing.get_origin(field.type) is Literal and value not in choices:
                raise InvalidArgumentError(f"`{name}` is {value!r}; choose from {', '.join(choices)}.")
        if not 0 <= self.prompt_dropout < 1:
            raise InvalidArgumentError(f"`prompt_dropout` is {self.prompt_dropout}; it must be in the range [0, 1).")
        if not self.routing_temperature > 0:
            raise InvalidArgumentError(f"`routing_temperature` is {self.routing_temperature}; it must be above 0.")


@dataclass
class RFPromptConfig(PromptSettings, PeftConfig):
    """The configuration of an RF-Prompt adapter. `RFPromptConfig()` is the paper's setting.

    Raises:
        InvalidArgumentError: A field is out of range, or `head`, `prompts` and `memory` are incompatible.
        FormatVersionError: `format_version` is from a later release.
    """

    prompts: PromptKind = option("rf_prompt", "The kind of prompts; 'none' trains only a head.")
    head: Literal["auto", "aasist", "own", "none"] = option("auto", "'auto' is the model's task head, or else AASIST.")
    memory: bool = option(False, "Add the closed-form memory. With head 'none' it scores alone.")
    modules_to_save: list[str] | None = option(None, "Additional modules of the base model to train and save.")
    target_modules: str = option(r"(\w+\.)?encoder", "The module that the adapter wraps.")

    # The adapter maintains these fields.
    num_experts: int = option(1, "The number of experts in the bank.")
    memory_width: int | None = option(None, "The memory's feature count per layer.")
    memory_statistics: PoolingKind = option("two", "The number of pooled statistic kinds; format 1 used five.")
    generator_names: list[str] | None = option(None, "The generators that the memory can name.")
    threshold: float = option(0.0, "A calibrated score above it gives the verdict real.")
    score_scale: float = option(1.0, "Calibration: the factor on the logit difference, real minus fake.")
    score_offset: float = option(0.0, "Calibration: the offset, fitted in training so that the threshold is 0.")
    backbone_fingerprint: str | None = option(None, "A digest of the backbone's weights. None skips the check.")
    format_version: int = option(FORMAT_VERSION, "The format version of the saved files.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = RFPromptType.RF_PROMPT
        check_format_version("This adapter", self.format_version, FORMAT_VERSION)
        # The other fields that versions 1 and 2 lack default to their behavior.
        if self.format_version == 1:
            self.memory_statistics = "five"
        if self.format_version < 3 and self.memory:
            self.memory_first_layer = 1
        self.format_version = FORMAT_VERSION
        if self.task_type is not None:
            raise InvalidArgumentError(f"`task_type` is {self.task_type}, but peft has no audio task. Leave it unset.")
        if self.head == "none" and not (self.memory and self.prompts == "none"):
            raise InvalidArgumentError("`head` is 'none', which requires `memory` to be true and `prompts` 'none'.")
        if self.head == "own" and (self.memory or self.needs_aasist):
            raise InvalidArgumentError("`head` is 'own', but a memory, the baselines and SPD require 'aasist'.")
        if self.prompts == "lora" and self.memory:
            raise InvalidArgumentError("`memory` is true, which requires frozen layers, but `prompts` is 'lora'.")
        self.validate()

    def resolve_num_layers(self, available: int) -> int:
        """Return `num_layers`, or its default for a backbone with `available` layers."""
        return self.num_layers or (min(available, _DEFAULT_MEMORY_LAYERS) if self.head == "none" else available)

    def reset_threshold(self) -> None:
        """Discard a fitted threshold, because the scores have changed."""
        if self.threshold:
            logger.warning("The fitted threshold %.3f is reset to 0, because the scores have changed.", self.threshold)
        self.threshold = 0.0

    def save_pretrained(self, save_directory: str, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, **kwargs)
        # `PeftModel.save_pretrained` passes `auto_mapping_dict` after it has written the weights. safetensors creates
        # them with mode 0600, whereas the config's mode follows the umask.
        if "auto_mapping_dict" in kwargs and (weights := Path(save_directory, SAFETENSORS_WEIGHTS_NAME)).exists():
            shutil.copymode(weights.with_name(CONFIG_NAME), weights)

    def to_json(self) -> bytes:
        return json.dumps(self.to_dict(), indent=2, sort_keys=True).encode()

    @property
    def needs_aasist(self) -> bool:
        return self.prompts not in ("rf_prompt", "none") or self.real_loss == "distillation"
