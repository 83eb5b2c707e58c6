"""An adapted model's forward pass. `PeftModel.forward` bypasses the tuner's, so this replaces the base model's."""

import inspect
import warnings
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils.output_capturing import capture_outputs

from rf_prompt_peft.adapter.layer import RFPromptLayer
from rf_prompt_peft.adapter.prompts.base import PromptInputs, compute_query
from rf_prompt_peft.backbone.encoder import extend_mask, repeat_over_padding
from rf_prompt_peft.backbone.families import Backbone
from rf_prompt_peft.backbone.front_end import prepare_inputs, project_features
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.devices import get_encoding_batch_size

_UNCALIBRATED_WARNING = (
    "The logits of this detector omit its calibration, so their softmax, which transformers' audio-classification "
    "pipeline returns, is not its fake probability. Use Detector.score or Detector.pipeline(), or pass "
    "pipeline_class=rf_prompt_peft.detection.pipeline.DetectionPipeline. They also split the audio into windows."
)


def replace_forward(model: PreTrainedModel) -> None:
    """Replace the model's forward with a partial, which `deepcopy` binds to the copy."""
    # Trainer keeps the dataset columns that the signature names, and infers from **kwargs that the loss is scaled.
    original = inspect.signature(model.forward).parameters.values()
    names = dict.fromkeys([*(p.name for p in original if p.kind != inspect.Parameter.VAR_KEYWORD), "labels"])
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names]
    model.forward = partial(_run_adapted_model, model)
    model.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]


def _run_adapted_model(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    layer = cast(RFPromptLayer, model.base_model.encoder)
    if layer.adapter is None:
        return type(model).forward(model, *args, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    if layer.has_detection_head:
        output = _classify_inputs(model.base_model, *args, **kwargs, return_dict=True)
    else:
        output = type(model).forward(model, *args, **kwargs, return_dict=True)
    if layer.training and layer.bank is not None and output.get("loss") is not None:
        output.loss = output.loss + layer.bank.compute_penalty()
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


@capture_outputs(tie_last_hidden_states=False)
def _classify_inputs(
    backbone: Backbone,
    input_values: Tensor | None = None,
    attention_mask: Tensor | None = None,
    labels: Tensor | None = None,
    *,
    input_features: Tensor | None = None,
    example_weights: Tensor | None = None,
    **frozen: Any,
) -> SequenceClassifierOutput:
    """Classify audio, or the features that `encode_frozen` computed from it."""
    layer: RFPromptLayer = backbone.encoder
    if (inputs := input_features if input_values is None else input_values) is not None:
        if labels is None and not layer.training and (layer.config.score_scale, layer.config.score_offset) != (1, 0):
            warnings.warn(_UNCALIBRATED_WARNING, stacklevel=1)
        frozen, attention_mask = encode_frozen(backbone, inputs, attention_mask)
    elif not frozen.keys() & {"frozen_states", "statistics"}:
        raise InvalidArgumentError("The model received no audio. Pass `input_values`, or W2V-BERT's `input_features`.")
    logits = None
    prompt_loss: Tensor | float = 0.0
    if layer.head is not None:
        prompt_inputs = PromptInputs(frozen["frozen_states"], frozen["query"], attention_mask, labels)
        with layer.autocast():
            frames, prompt_loss = layer.run_prompted(prompt_inputs)
            logits = layer.head(repeat_over_padding(frames, extend_mask(attention_mask, frames.shape[1])))
    # A head is trained without the memory, which would otherwise mask its errors.
    if layer.memory is not None and (logits is None or not layer.training):
        logits = layer.memory(frozen["statistics"], logits)
    assert logits is not None
    loss = None if labels is None else _compute_cross_entropy(logits, labels, example_weights) + prompt_loss
    return SequenceClassifierOutput(loss=loss, logits=logits)  # type: ignore[arg-type]


def _compute_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return F.cross_entropy(logits.float(), labels)
    return F.cross_entropy(logits.float(), labels, reduction="none") @ weights / weights.sum()


def encode_frozen(
    backbone: Backbone, inputs: Tensor, mask: Tensor | None = None
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return the features that no trainable weight affects, as keyword arguments of the model, and the frame mask."""
    layer: RFPromptLayer = backbone.encoder
    with layer.autocast():
        projected, mask = project_features(backbone, inputs.to(layer.dtype), mask)
        return layer.run_frozen(projected, mask), mask


def encode_windows(backbone: Backbone, windows: Tensor) -> dict[str, Tensor]:
    """Return the features of `encode_frozen` for standardized `windows`, (batch, sample), on any device."""
    windows = windows.to(backbone.encoder.device)
    return encode_frozen(backbone, prepare_inputs(backbone.config, windows))[0]


@torch.no_grad()
def encode_queries(backbone: Backbone, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the routing queries, (batch, hidden). Clips are encoded in chunks to bound the memory use."""
    layer: RFPromptLayer = backbone.encoder
    queries, chunk_size = [], get_encoding_batch_size(layer.device)
    for start in range(0, len(inputs), chunk_size):
        chunk = inputs[start : start + chunk_size].to(layer.device, layer.dtype)
        chunk_mask = None if mask is None else mask[start : start + chunk_size].to(layer.device)
        with layer.autocast():
            queries.append(compute_query(*project_features(backbone, chunk, chunk_mask)))
    return torch.cat(queries)
