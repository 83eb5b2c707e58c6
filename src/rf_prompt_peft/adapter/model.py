"""The PEFT tuner."""

import copy
import re
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTuner
from torch import Tensor, nn

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_queries, replace_forward
from rf_prompt_peft.adapter.heads.memory import MAX_FEATURE_COUNT
from rf_prompt_peft.adapter.layer import PROMPT_CLASSES, RFPromptLayer
from rf_prompt_peft.adapter.prompts.bank import PromptBank
from rf_prompt_peft.backbone.families import FAMILIES, Backbone, get_family
from rf_prompt_peft.backbone.fingerprint import combine_digests, compute_sign_digest
from rf_prompt_peft.backbone.loading import validate_num_layers
from rf_prompt_peft.backbone.pooling import count_statistics
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError
from rf_prompt_peft.labels import FAKE, REAL

MAX_PARENT_CLIPS = 512
_TASK_HEAD_MODULES = ("projector", "classifier", "lm_head")
_DETECTOR_LABELS = {"id2label": {REAL: "real", FAKE: "fake"}, "label2id": {"real": REAL, "fake": FAKE}}
# The dictionaries of modules by adapter name: those of `RFPromptLayer`, and those of peft's LoRA layers.
_CONTAINER_PATTERN = r"rf_prompt_\w+|layers\.\d+\.[\w.]+\.lora_[AB]"


class RFPromptModel(BaseTuner):
    """The tuner that `get_peft_model(model, RFPromptConfig())` creates. The `PeftModel` forwards its methods."""

    prefix = "rf_prompt_"
    tuner_layer_cls = RFPromptLayer

    @property
    def backbone(self) -> Backbone:
        """The base model without its task head."""
        return self.model.base_model

    @property
    def layer(self) -> RFPromptLayer:
        """The layer that wraps the encoder and holds the adapters' modules."""
        return self.backbone.encoder

    @property
    def bank(self) -> PromptBank:
        """The active adapter's real prompt and fake experts. Raises `InvalidArgumentError` if it has none."""
        if self.layer.bank is None:
            raise InvalidArgumentError(f"This adapter has no expert bank: `prompts` is {self.layer.config.prompts!r}.")
        return self.layer.bank

    def add_expert(
        self, fake_inputs: Tensor | None = None, attention_mask: Tensor | None = None, *, queries: Tensor | None = None
    ) -> int | None:
        """Start the next task: anchor the real prompt, freeze the experts, and add one that inherits from the closest.

        The adapter is trainable afterwards, and needs a new optimizer.

        Args:
            fake_inputs: The task's fake clips, as model inputs. The first 512 select the parent.
            attention_mask: The padding mask of `fake_inputs`.
            queries: The clips' routing queries, (batch, hidden), instead of `fake_inputs`.

        Returns:
            The parent's index, or None if `inherit_expert` is false.

        Raises:
            InvalidArgumentError: The adapter has no expert bank, or the clips are missing or not finite.
        """
        bank = self.bank
        if queries is None and fake_inputs is not None and len(fake_inputs):
            queries = encode_queries(self.backbone, fake_inputs[:MAX_PARENT_CLIPS], attention_mask)
        if queries is None or not len(queries) or not queries.isfinite().all():
            raise InvalidArgumentError("add_expert requires at least one fake clip, and only finite samples.")
        parent = bank.add_expert(queries[:MAX_PARENT_CLIPS].mean(dim=0).to(bank.real.device))
        self.layer.config.inference_mode = False
        self.set_adapter(self.active_adapter)
        return parent

    def routing_weights(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Compute each expert's weight in each clip's fake prompt (Eq. 5).

        Args:
            inputs: A batch of model inputs.
            attention_mask: The padding mask of `inputs`.

        Returns:
            The weights, (batch, expert). Each row sums to 1.

        Raises:
            InvalidArgumentError: The adapter has no expert bank.
        """
        return self.bank.compute_routing_weights(encode_queries(self.backbone, inputs, attention_mask))

    def retention_losses(self) -> dict[str, Tensor]:
        """Compute the unweighted regularization terms.

        Returns:
            The scalars `real` (Eq. 2) and `orthogonality` (Eq. 4). Both are zero in the first task.

        Raises:
            InvalidArgumentError: The adapter has no expert bank.
        """
        return self.bank.compute_retention_losses()

    def train(self, mode: bool = True) -> "RFPromptModel":
        """Keep the backbone in eval mode, without dropout, LayerDrop, SpecAugment or BatchNorm updates."""
        super().train(mode)
        self.backbone.eval()
        self.layer.base_layer.eval()
        self.layer.train(mode)
        return self

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = False) -> None:
        super().set_adapter(adapter_name, inference_mode)
        self._update_label_names()

    def unload(self) -> nn.Module:
        model: Any = super().unload()
        del model.forward
        model.config.update(self._original_labels)
        return model.eval()

    def _enable_adapter_layers(self, enabled: bool = True) -> None:
        super()._enable_adapter_layers(enabled)
        self._update_label_names()

    def _update_label_names(self) -> None:
        self.model.config.update(_DETECTOR_LABELS if self.layer.has_detection_head else self._original_labels)

    def _enable_peft_forward_hooks(self, *_: Any, adapter_names: Any = None, **__: Any) -> nullcontext[None]:
        if adapter_names is not None:
            raise InvalidArgumentError("A batch cannot mix RF-Prompt adapters. Use set_adapter, not `adapter_names`.")
        return nullcontext()

    def _check_merge_allowed(self) -> NoReturn:
        raise InvalidArgumentError("This adapter cannot be merged into the backbone. Use save_pretrained, or unload.")

    # Injection

    def _pre_injection_hook(self, model: Any, config: PeftConfig, adapter_name: str) -> None:
        get_family(getattr(model, "config", None), type(model).__name__)
        if isinstance(self.layer, RFPromptLayer):
            raise InvalidArgumentError(
                "This model already holds an RF-Prompt adapter. Reload the base model, call unload() on the "
                "adapted model, or use its add_adapter or load_adapter."
            )
        self._original_labels: dict = {"id2label": model.config.id2label, "label2id": model.config.label2id}
        # Computed once, because `speed_up` replaces the linear layers.
        self._projection_digest: str = compute_sign_digest(self.backbone.feature_projection)
        self._layer_digests: list[str] = [compute_sign_digest(layer) for layer in self.backbone.encoder.layers]

    def _prepare_adapter_config(self, peft_config: Any, model_config: dict[str, Any]) -> RFPromptConfig:
        """Resolve the model-dependent fields in a copy, so that the caller can reuse `peft_config`."""
        config = copy.deepcopy(peft_config)
        layer_count = len(self._layer_digests)
        config.num_layers = config.resolve_num_layers(layer_count)
        validate_num_layers(config.num_layers, layer_count)
        fingerprint = combine_digests([self._projection_digest, *self._layer_digests[: config.num_layers]])
        if config.backbone_fingerprint not in (None, fingerprint):
            raise CheckpointError(
                f"This adapter was trained on {config.base_model_name_or_path or 'another backbone'}, and the weights "
                f"of {self.model.name_or_path or 'this model'} differ. Load the backbone it was trained on."
            )
        config.backbone_fingerprint = fingerprint
        self._validate_prompts(config)

        task_head = [name for name in _TASK_HEAD_MODULES if hasattr(self.model, name)]
        if config.head == "auto":
            config.head = "own" if task_head and not (config.memory or config.needs_aasist) else "aasist"
        if config.head == "own":
            if not task_head:
                raise InvalidArgumentError("`head` is 'own', but this model has no task head. Load a task model.")
            if getattr(self.model.config, "use_weighted_layer_sum", False) and config.num_layers < layer_count:
                raise InvalidArgumentError(f"`num_layers` is {config.num_layers}, but the head requires all layers.")
            config.modules_to_save = sorted({*task_head, *(config.modules_to_save or ())})
        if config.memory:
            self._resolve_memory_fields(config, config.num_layers)
        if config.final_layer_norm is None:
            config.final_layer_norm = config.head == "own" or config.prompts != "rf_prompt"

        self.peft_config.update({name: config for name, stored in self.peft_config.items() if stored is peft_config})
        return config

    def _resolve_memory_fields(self, config: RFPromptConfig, num_layers: int) -> None:
        config.memory_width = config.memory_width or min(count_statistics(self.model.config), MAX_FEATURE_COUNT)
        default_first_layer = min(get_family(self.model.config).memory_first_layer, num_layers)
        config.memory_first_layer = first_layer = config.memory_first_layer or default_first_layer
        if first_layer > num_layers:
            raise InvalidArgumentError(f"`memory_first_layer` is {first_layer}, but `num_layers` is {num_layers}.")

    def _validate_prompts(self, config: RFPromptConfig) -> None:
        family, hidden_size = get_family(self.model.config), self.model.config.hidden_size
        if max(config.num_real_tokens, config.num_fake_tokens) > hidden_size:
            raise InvalidArgumentError(f"A prompt can have at most {hidden_size} tokens on this backbone.")
        if (prompt_class := PROMPT_CLASSES.get(config.prompts)) and not prompt_class.supports_family(family):
            names = ", ".join(other.name for other in FAMILIES.values() if prompt_class.supports_family(other))
            raise InvalidArgumentError(f"{config.prompts} cannot adapt {family.name}. Use another method or {names}.")

    def _create_and_replace(
        self, peft_config: Any, adapter_name: str, target: Any, target_name: str, parent: nn.Module, *_: Any, **__: Any
    ) -> None:
        if not isinstance(target, RFPromptLayer):
            target = RFPromptLayer(target)
            setattr(parent, target_name, target)
            replace_forward(self.model)
        target.update_layer(adapter_name, peft_config)

    def _replace_module(self, parent: nn.Module, child_name: str, new_module: nn.Module, child: nn.Module) -> None:
        setattr(parent, child_name, new_module)

    def _post_injection_hook(self, model: nn.Module, config: PeftConfig, adapter_name: str) -> None:
        self.train(not config.inference_mode)

    # Saving and loading

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        return re.sub(rf"({_CONTAINER_PATTERN})\.{re.escape(adapter_name)}\.", r"\1.", key)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: PeftConfig, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Match keys from the adapter's container on, which makes them independent of a task head, and validate them.

        peft would only warn about a mismatch, and a detector with random weights still returns scores.
        """

        def shorten_key(key: str) -> str:
            return _strip_module_path(cls._remove_adapter_name_from_key(key, adapter_name))

        adapter_pattern = re.compile(rf"({_CONTAINER_PATTERN})\.{re.escape(adapter_name)}\.")
        model_state = model.state_dict()
        model_keys = {shorten_key(key): key for key in model_state if adapter_pattern.search(key)}
        remapped = {model_keys.get(_strip_module_path(key), key): value for key, value in state_dict.items()}
        errors = [f"{name} is missing" for name, key in model_keys.items() if key not in remapped]
        for key, value in remapped.items():
            if key not in model_state:
                errors.append(f"{shorten_key(key)} is unexpected")
            elif value.shape != model_state[key].shape:
                errors.append(f"{shorten_key(key)} has shape {list(value.shape)}, not {list(model_state[key].shape)}")
            elif not torch.isfinite(value).all():
                errors.append(f"{shorten_key(key)} is not finite")
        if errors:
            remainder = f"; and {len(errors) - 3} more" if len(errors) > 3 else ""
            raise CheckpointError(
                f"The saved weights do not fit the adapter '{adapter_name}': {'; '.join(errors[:3])}{remainder}. "
                "Load them with their own adapter_config.json, through PeftModel.from_pretrained or under a new name."
            )
        # peft reports each absent key that contains `adapter_name`, so an adapter named "memory" would be reported to
        # lack the `rf_prompt_memory` keys of the other adapters. Those keep their current values.
        unchanged = {key: value for key, value in model_state.items() if cls.prefix in key and adapter_name in key}
        return unchanged | remapped


class AdaptedModel(PeftModel):
    """The static type of a `PeftModel` with an RF-Prompt adapter, whose `__getattr__` forwards these to the tuner."""

    backbone: Backbone
    layer: RFPromptLayer
    bank: PromptBank


def _strip_module_path(key: str) -> str:
    match = re.search(_CONTAINER_PATTERN, key)
    return key[match.start() :] if match else key
