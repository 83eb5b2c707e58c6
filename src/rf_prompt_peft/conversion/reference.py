"""Import of checkpoints from the paper's reference implementation."""

import os
import pickle
import re
from typing import Any, cast

import torch
from peft import get_peft_model
from transformers import PretrainedConfig

from rf_prompt_peft.adapter.config import RFPromptConfig
from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.prompts.bank import NO_PARENT
from rf_prompt_peft.backbone.families import get_family, has_stable_layer_norm
from rf_prompt_peft.backbone.loading import find_cached_commit, load_backbone
from rf_prompt_peft.errors import CheckpointError, add_error_context

Weights = dict[str, torch.Tensor]

# Applied in order, these substitutions convert the keys of the authors' head to those of `AASIST`.
_HEAD_KEY_RENAMES = {
    r"^LL\.": "projection.",
    r"^first_bn\.": "input_norm.",
    r"^first_bn1\.": "output_norm.",
    r"^pos_S$": "spectral_positions",
    r"^out_layer\.": "classifier.",
    r"^encoder\.(\d)\.0\.": r"blocks.\1.",
    r"\.conv_downsample\.": ".shortcut.",
    r"\.bn2?\.": ".norm.",
    r"^GAT_layer_S\.": "spectral_graph.0.",
    r"^GAT_layer_T\.": "temporal_graph.0.",
    r"^pool_S\.": "spectral_graph.1.",
    r"^pool_T\.": "temporal_graph.1.",
    r"^master(\d)$": r"branches.\1.master",
    r"^HtrgGAT_layer_ST(\d)1\.": r"branches.\1.first.",
    r"^HtrgGAT_layer_ST(\d)2\.": r"branches.\1.second.",
    r"^pool_hS(\d)\.": r"branches.\1.spectral_pool.",
    r"^pool_hT(\d)\.": r"branches.\1.temporal_pool.",
    r"^branches\.1\.": "branches.0.",
    r"^branches\.2\.": "branches.1.",
    r"\.proj\.": ".gate.",
    r"\.proj_type1\.": ".temporal.",
    r"\.proj_type2\.": ".spectral.",
    r"\.(att_proj|att_weight|proj_with_att|proj_without_att)M\b": r".master.\1",
    r"(?<!\.master)\.(att_proj|att_weight|proj_with_att|proj_without_att)": r".nodes.\1",
    r"\.att_proj\.": ".pair.",
    r"\.att_weight": ".score",
    r"\.proj_with_att\.": ".neighbours.",
    r"\.proj_without_att\.": ".own.",
}
_ROUTING_BY_MODE = {"response": "soft", "uniform": "uniform"}
_MODEL_TYPES = {"xlsr": "wav2vec2", "wavlm": "wavlm", "w2vbert": "wav2vec2-bert"}


def import_checkpoint(checkpoint: str | os.PathLike[str], backbone: str) -> AdaptedModel:
    """Convert a checkpoint of the authors' code to an adapted model.

    Args:
        checkpoint: The `.pt` file. It is read with `weights_only=True`.
        backbone: The directory, Hub id or `HUB_ID@REVISION` of the model that it was trained on.

    Returns:
        The model, in eval mode.

    Raises:
        CheckpointError: The file is corrupt, is of an unsupported kind, or does not match the backbone.
    """
    remedy = "Pass a best_dev_*.pt, after_*.pt or latest.pt as the authors' code wrote it."
    with add_error_context(checkpoint):
        try:
            saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
            raise CheckpointError(f"It is corrupt, or holds more than tensors and plain values. {remedy}") from error
        try:
            return _convert_checkpoint(saved, backbone)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise CheckpointError(f"It has an unexpected structure ({error!r}). {remedy}") from error


def _convert_checkpoint(saved: dict[str, Any], backbone_name: str) -> AdaptedModel:
    state, args = saved["model_state"], saved.get("args") or {}
    if state["kind"] not in ("developmental_prompt", "frozen_backbone"):
        raise CheckpointError(
            f"Its kind is '{state['kind']}'. Only RF-Prompt ('developmental_prompt') and the methods without "
            "prompts ('frozen_backbone') can be imported."
        )
    head = _convert_head_weights(state["w2vaasist"])
    bank = _convert_bank_weights(saved, args) if state["kind"] == "developmental_prompt" else None
    backbone = load_backbone(backbone_name)
    _validate_backbone(backbone.config, args, head, bank)

    config = RFPromptConfig(prompts="none") if bank is None else _create_prompt_config(bank, args)
    model = cast(AdaptedModel, get_peft_model(backbone, config, revision=find_cached_commit(backbone_name)))
    try:
        model.layer.get_component(AASIST).load_state_dict(head)
        if bank is not None:
            model.bank.load_state_dict(bank)
    except RuntimeError as error:
        raise CheckpointError(f"Its weights do not fit: {' '.join(str(error).split())[:300]}") from error
    return model.eval()


def _validate_backbone(config: PretrainedConfig, args: dict[str, Any], head: Weights, bank: Weights | None) -> None:
    """Check the family and the shape. The checkpoint has no record of the backbone's weights."""
    model_type = _MODEL_TYPES.get(args.get("ssl_backbone", ""), config.model_type)
    num_layers = config.num_hidden_layers if bank is None else len(bank["real"])
    expected = (model_type, num_layers, head["projection.weight"].shape[1])
    actual = (config.model_type, config.num_hidden_layers, config.hidden_size)
    if expected != actual:
        describe_model = "a {} model with {} layers and hidden size {}".format
        raise CheckpointError(
            f"It was trained on {describe_model(*expected)}, but {config.name_or_path} is {describe_model(*actual)}. "
            "Pass the backbone that it was trained on."
        )
    if bank is not None:
        _validate_stem(config)


def _validate_stem(config: PretrainedConfig) -> None:
    """The authors' prompted encoder applies its LayerNorm before the first layer in every WavLM, and in no other."""
    if get_family(config).is_conformer or (config.model_type == "wavlm") != has_stable_layer_norm(config):
        return
    difference = "applies the final LayerNorm" if config.model_type == "wavlm" else "skips the LayerNorm"
    raise CheckpointError(
        f"The authors' code {difference} before the first layer of {config.name_or_path}, so these prompts "
        "would give different scores here. Train on this backbone with `rf-prompt train` instead."
    )


def _create_prompt_config(bank: Weights, args: dict[str, Any]) -> RFPromptConfig:
    if (mode := args.get("prompt_joint_mode", "response")) not in _ROUTING_BY_MODE:
        raise CheckpointError(f"Its prompt_joint_mode is '{mode}'. Only 'response' and 'uniform' can be imported.")
    return RFPromptConfig(
        num_experts=len(bank["bases"]),
        num_real_tokens=bank["real"].shape[1],
        num_fake_tokens=bank["bases"].shape[2],
        routing=_ROUTING_BY_MODE[mode],  # type: ignore[arg-type]
        routing_temperature=args.get("prompt_router_temperature", RFPromptConfig.routing_temperature),
    )


def _convert_bank_weights(saved: dict[str, Any], args: dict[str, Any]) -> Weights:
    prompts, task_count = saved["model_state"]["prompt_encoder"], saved["model_state"]["task_count"]
    experts = [prompts[f"fake_prompts.{index}"] for index in range(task_count)]
    bases = [prompts[f"fake_prompt_bases.{index}"] for index in range(task_count)]
    has_real_prompt = not args.get("prompt_no_shared_real")
    real = prompts["real_prompt"] if has_real_prompt else experts[0][:, :0]
    anchor = (saved.get("method_state") or {}).get("spd_teacher_prompt")
    parents = [next((i for i, expert in enumerate(experts) if expert.equal(base)), NO_PARENT) for base in bases]
    return {
        "real": real,
        "anchor": real if anchor is None or not has_real_prompt else anchor,
        "bases": torch.stack(bases),
        "parents": torch.tensor(parents),
        **{f"experts.{index}": expert for index, expert in enumerate(experts)},
    }


def _convert_head_weights(reference_weights: Weights) -> Weights:
    weights = {}
    for name, tensor in reference_weights.items():
        # The authors' blocks have a `bn1` whose output is discarded.
        if ".bn1." not in name:
            for pattern, replacement in _HEAD_KEY_RENAMES.items():
                name = re.sub(pattern, replacement, name)
            weights[name] = tensor
    for name in [name.removesuffix("11") for name in weights if name.endswith(".score11")]:
        weights[name] = torch.cat([weights.pop(name + edge_type) for edge_type in ("11", "12", "22")], dim=1)
    return weights
