"""The PEFT layer that wraps a backbone's encoder."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.heads.memory import MemoryHead
from rf_prompt_peft.adapter.prompts.bank import PromptBank
from rf_prompt_peft.adapter.prompts.base import PromptedOutput, PromptInputs, Prompts, compute_query
from rf_prompt_peft.adapter.prompts.keyed import KeyedPrefixes
from rf_prompt_peft.adapter.prompts.lora import LoraForward, add_lora_layers, get_lora_layers, remove_lora_layers
from rf_prompt_peft.adapter.prompts.mixture import PrefixMixture
from rf_prompt_peft.adapter.prompts.single import SinglePrefix
from rf_prompt_peft.adapter.prompts.tokens import InputTokens
from rf_prompt_peft.backbone.encoder import disable_prompts, enable_prompts, run_final_layer_norm, run_layers, run_stem
from rf_prompt_peft.backbone.families import Encoder
from rf_prompt_peft.backbone.pooling import (
    disable_activation_capture,
    enable_activation_capture,
    pool_layer_statistics,
)
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.hardware import get_float_dtype

Component = TypeVar("Component", bound=nn.Module)
PROMPT_CLASSES: dict[str, Any] = {
    "rf_prompt": PromptBank,
    "oiso_prompt": InputTokens,
    "single_prompt": SinglePrefix,
    "ka_prompt": KeyedPrefixes,
    "smope": PrefixMixture,
    "lora": LoraForward,
}


class RFPromptLayer(nn.Module, BaseTunerLayer):
    """Wraps the entire encoder, and owns each adapter's prompts, head and memory."""

    adapter_layer_names = ("rf_prompt_bank", "rf_prompt_head", "rf_prompt_memory")
    other_param_names = ("configs",)

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.base_layer = encoder
        self.rf_prompt_bank = nn.ModuleDict()
        self.rf_prompt_head = nn.ModuleDict()
        self.rf_prompt_memory = nn.ModuleDict()
        self.configs: dict[str, RFPromptConfig] = {}
        # The dtype of matrix products after `speed_up`.
        self.precision: torch.dtype | None = None
        enable_prompts(encoder)

    def update_layer(self, adapter_name: str, config: RFPromptConfig) -> None:
        self.configs[adapter_name] = config
        # The head is initialized first, so that one seed gives every method the same head.
        if config.head == "aasist":
            self.rf_prompt_head[adapter_name] = AASIST(self.base_layer.config.hidden_size)
        if config.prompts != "none":
            self.rf_prompt_bank[adapter_name] = PROMPT_CLASSES[config.prompts](config, self.base_layer)
        if config.prompts == "lora":
            add_lora_layers(self.base_layer, adapter_name, config)
        if config.memory:
            assert config.num_layers and config.memory_first_layer and config.memory_width
            shape = config.num_layers - config.memory_first_layer + 1, config.memory_width
            self.rf_prompt_memory[adapter_name] = MemoryHead(*shape, len(config.generator_names or ()))
            enable_activation_capture(self.base_layer)
        self._move_adapter_to_device_of_base_layer(adapter_name)

    @property
    def adapter(self) -> str | None:
        """The name of the active adapter, if any."""
        active = [] if self.disable_adapters else [name for name in self.active_adapters if name in self.configs]
        return active[0] if active else None

    @property
    def config(self) -> RFPromptConfig:
        if self.adapter is None:
            raise InvalidArgumentError("No adapter is active. Exit the disable_adapter() block, or call set_adapter.")
        return self.configs[self.adapter]

    @property
    def prompts(self) -> Prompts | None:
        return self._get_active_module(self.rf_prompt_bank)

    @property
    def bank(self) -> PromptBank | None:
        return self.prompts if isinstance(self.prompts, PromptBank) else None

    @property
    def head(self) -> AASIST | None:
        return self._get_active_module(self.rf_prompt_head)

    @property
    def memory(self) -> MemoryHead | None:
        return self._get_active_module(self.rf_prompt_memory)

    def get_component(self, component_type: type[Component]) -> Component:
        """Return the active adapter's prompts, head or memory of this type, for callers that require it."""
        for component in (self.prompts, self.head, self.memory):
            if isinstance(component, component_type):
                return component
        raise InvalidArgumentError(f"This adapter has no {component_type.__name__}. Use a method that adds one.")

    @property
    def has_detection_head(self) -> bool:
        """Whether the adapter computes the logits of real and fake, instead of the model's own task head."""
        return self.head is not None or self.memory is not None

    @property
    def device(self) -> torch.device:
        return self.base_layer.layers[0].final_layer_norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the norms and the residual stream, which `speed_up` leaves in float32."""
        return self.base_layer.layers[0].final_layer_norm.weight.dtype

    def autocast(self) -> torch.autocast:
        """Return the autocast context for the precision of `speed_up`, or else one that keeps the caller's state."""
        device = self.device.type
        if self.precision is None:
            return torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return torch.autocast(device, torch.bfloat16, enabled=self.precision == torch.bfloat16)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> BaseModelOutput:
        if self.adapter is None:
            return self.base_layer(hidden_states, attention_mask=attention_mask, **kwargs)
        frozen = self.run_frozen(hidden_states, attention_mask)
        output = self.run_prompted(PromptInputs(frozen["frozen_states"], frozen["query"], attention_mask))
        return BaseModelOutput(output.frames)  # type: ignore[arg-type]

    def run_frozen(self, projected: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Return the features that no trainable weight affects.

        A memory reads `statistics`. A head reads `query` and `frozen_states`, which is the stem's output or, without
        prompts, the last layer's.
        """
        encoder, config, frozen, projected = self.base_layer, self.config, {}, projected.to(self.dtype)
        if self.memory is not None:
            stem, width = run_stem(encoder, projected, mask), self.memory.weight.shape[1]
            layers = range((config.memory_first_layer or 1) - 1, config.num_layers or 0)
            frozen["statistics"] = pool_layer_statistics(encoder, stem, mask, layers, width, config.memory_statistics)
        if config.head == "none":
            return frozen
        if self.prompts is not None:
            states, query = self.prompts.run_frozen(encoder, projected, mask)
        else:
            assert config.num_layers is not None
            states = run_layers(encoder, run_stem(encoder, projected, mask), mask, config.num_layers)
            states, query = self.apply_final_layer_norm(states), compute_query(projected, mask)
        # Rounded to the cache's dtype, so that a score is the same with and without the cache.
        return frozen | {"frozen_states": states.to(get_float_dtype(self.precision or self.dtype)), "query": query}

    def run_prompted(self, inputs: PromptInputs) -> PromptedOutput:
        """Run the part of the encoder that follows `run_frozen`."""
        inputs = inputs._replace(states=inputs.states.to(self.dtype))
        if self.prompts is None:
            return PromptedOutput(inputs.states)
        frames, loss = self.prompts.run_prompted(self.base_layer, inputs)
        return PromptedOutput(self.apply_final_layer_norm(frames), loss)

    def apply_final_layer_norm(self, frames: Tensor) -> Tensor:
        return run_final_layer_norm(self.base_layer, frames) if self.config.final_layer_norm else frames

    def _get_active_module(self, modules: nn.ModuleDict) -> Any:
        return dict(modules.items()).get(self.adapter or "")

    def train(self, mode: bool = True) -> "RFPromptLayer":
        """Skip the encoder's modules, which stay in eval mode. Each traversal of them delays a GPU's step."""
        self.training = mode
        for name in self.adapter_layer_names:
            getattr(self, name).train(mode)
        for layer in self.base_layer.layers:
            # Only activation checkpointing reads this flag; the layer's dropout modules have their own.
            layer.training = mode
        return self

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        if not isinstance(adapter_names, str) and len(adapter_names) > 1:
            raise InvalidArgumentError(f"RF-Prompt adapters cannot be stacked. Choose one of {adapter_names}.")
        super().set_adapter(adapter_names, inference_mode)
        # In this method and the next, peft visits only the layers of the tuner's own class.
        for lora_layer in get_lora_layers(self.base_layer).values():
            lora_layer.set_adapter(adapter_names, inference_mode)

    def delete_adapter(self, adapter_name: str) -> None:
        super().delete_adapter(adapter_name)
        for lora_layer in get_lora_layers(self.base_layer).values():
            lora_layer.delete_adapter(adapter_name)

    def unload_and_optionally_merge_module(self, **_: Any) -> nn.Module:
        disable_prompts(self.base_layer)
        remove_lora_layers(self.base_layer)
        disable_activation_capture(self.base_layer)
        return self.base_layer

    def _freeze_non_trainable_peft_weights(self, adapter_names: str | Sequence[str] | None = None) -> None:
        for bank in self.rf_prompt_bank.values():
            bank.freeze_old_experts()  # type: ignore[operator]

    def _get_base_layer_device_and_dtype(self, base_layer: nn.Module) -> tuple[torch.device, None]:
        return self.device, None
