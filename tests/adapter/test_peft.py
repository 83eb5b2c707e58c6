"""The adapter under peft's API, including the cases that peft would let fail silently."""

import json

import pytest
import tiny
import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForAudioClassification, Trainer, TrainingArguments

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.heads.aasist import AASIST
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import CheckpointError, FormatVersionError, InvalidArgumentError
from rf_prompt_peft.labels import FAKE, REAL

INPUTS, LABELS = tiny.create_inputs(), torch.tensor([REAL, FAKE, FAKE])


@pytest.fixture
def model(tiny_backbone):
    model = get_peft_model(load_backbone(str(tiny_backbone)), RFPromptConfig())
    model.add_expert(INPUTS)
    return model.eval()


@pytest.fixture
def adapter_directory(model, tmp_path):
    DetectorCheckpoint(tmp_path).save(model)
    return tmp_path


def update_config(directory, **changes):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_head_parameter_count_matches_reference_without_unused_norms():
    assert sum(p.numel() for p in AASIST(1024).parameters()) == 447_242 - 2 * (32 + 32 + 64 + 64 + 64)


@pytest.mark.parametrize("model_type", ["bert", "sew-d", "whisper"])
def test_unsupported_model_is_rejected_by_name(model_type):
    with torch.device("meta"):
        other = AutoModel.from_config(AutoConfig.for_model(model_type))
    with pytest.raises(InvalidArgumentError, match=f"{type(other).__name__} is a '{model_type}' model.*HuBERT"):
        get_peft_model(other, RFPromptConfig())


@pytest.mark.parametrize(
    "setting",
    [
        {"routing": "hard"},
        {"head": "linear"},
        {"head": "own"},
        {"num_fake_tokens": 0},
        {"num_layers": 4},
        {"prompt_dropout": 1.0},
        {"routing_temperature": 0},
        {"real_loss_weight": float("nan")},
        {"task_type": "SEQ_CLS"},
    ],
    ids=str,
)
def test_invalid_setting_is_rejected_by_name(setting):
    with pytest.raises(InvalidArgumentError, match=f"^`{next(iter(setting))}` is"):
        get_peft_model(tiny.create_backbone(), RFPromptConfig(**setting))


def test_loss_includes_retention_terms_only_in_train_mode(model):
    with torch.no_grad():
        model.bank.real.normal_()
    for mode in (False, True):
        output, terms = model.train(mode)(INPUTS, labels=LABELS), model.retention_losses()
        penalty = terms["real"] + 0.1 * terms["orthogonality"]
        assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, LABELS) + mode * penalty)


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForAudioClassification])
def test_transformers_trainer_trains_and_evaluates(tmp_path, auto_class):
    model = get_peft_model(tiny.create_backbone(auto_class=auto_class), RFPromptConfig())
    rows = Dataset.from_dict({"input_values": INPUTS.tolist(), "label": LABELS.tolist(), "speaker": list("abc")})
    args = TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, label_names=["labels"])
    trainer, before = Trainer(model, args, train_dataset=rows, eval_dataset=rows), model.bank.real.detach().clone()
    trainer.train()
    assert not model.bank.real.equal(before) and not trainer.model_accepts_loss_kwargs
    assert trainer.evaluate()["eval_loss"] == pytest.approx(model(INPUTS, labels=LABELS).loss.item(), abs=1e-5)


def test_retention_losses_in_inference_mode_and_float64(model, adapter_directory):
    expected = model.retention_losses()
    with torch.inference_mode():
        assert_close(DetectorCheckpoint.resolve(adapter_directory).load_model().retention_losses(), expected)
    assert_close(model.double().retention_losses(), expected)


def test_prompted_layers_compile_without_graph_breaks(model, monkeypatch):
    # Without oneDNN, speed_up uses the same modules as on a GPU.
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    speed_up(model, "bfloat16")
    expected = torch.autograd.grad(model(INPUTS, labels=LABELS).loss, model.bank.real)
    for layer in model.layer.base_layer.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_close(torch.autograd.grad(model(INPUTS, labels=LABELS).loss, model.bank.real), expected)


def test_mixed_adapter_batch_is_rejected(model):
    with pytest.raises(InvalidArgumentError, match="cannot mix"):
        model(INPUTS, adapter_names=["default"] * 3)


def test_tuple_output(model):
    output = model(INPUTS, labels=LABELS)
    assert_close(model(input_values=INPUTS, labels=LABELS, return_dict=False), (output.loss, output.logits))


def test_config_is_reusable_across_models():
    config = RFPromptConfig()
    get_peft_model(tiny.create_backbone(), config).add_expert(INPUTS)
    assert len(get_peft_model(tiny.create_backbone("hubert"), config).bank.experts) == 1


def test_aasist_replaces_task_head():
    base = tiny.create_backbone(auto_class=AutoModelForAudioClassification, num_labels=5)
    model = get_peft_model(base, RFPromptConfig(head="aasist"))
    assert model(INPUTS).logits.shape == (3, 2)
    with model.disable_adapter():
        assert model(INPUTS, labels=LABELS + 3).logits.shape == (3, 5)


def test_empty_real_prompt_trains_and_loads(tmp_path):
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig(num_real_tokens=0))
    model.add_expert(INPUTS)
    assert model(INPUTS, labels=LABELS).loss.isfinite()
    model.save_pretrained(tmp_path)
    assert_close(
        PeftModel.from_pretrained(tiny.create_backbone(), tmp_path)(INPUTS).logits, model.eval()(INPUTS).logits
    )


def test_adapters_can_be_added_switched_and_deleted(model, adapter_directory):
    other = get_peft_model(tiny.create_backbone(), RFPromptConfig(prompts="none", num_layers=2)).eval()
    unprompted_logits = other(INPUTS).logits
    other.load_adapter(adapter_directory, "prompted")
    assert_close(other(INPUTS).logits, unprompted_logits)
    other.set_adapter("prompted")
    assert_close(other(INPUTS).logits, model(INPUTS).logits)
    assert [expert.requires_grad for expert in other.bank.experts] == [False, True]
    assert other.get_model_status().available_adapters == ["default", "prompted"]

    other.save_pretrained(adapter_directory / "both")
    assert_close(
        PeftModel.from_pretrained(tiny.create_backbone(), adapter_directory / "both/prompted")(INPUTS).logits,
        model(INPUTS).logits,
    )
    with pytest.warns(match="was active"):
        other.delete_adapter("prompted")
    assert_close(other(INPUTS).logits, unprompted_logits)


def test_loaded_adapter_starts_next_task(adapter_directory):
    model = DetectorCheckpoint.resolve(adapter_directory).load_model()
    assert model.add_expert(INPUTS) in (0, 1)
    assert [expert.requires_grad for expert in model.bank.experts] == [False, False, True]
    assert model.bank.real.requires_grad and model.layer.head.classifier.weight.requires_grad


@pytest.mark.parametrize("clips", [INPUTS[:0], INPUTS * torch.nan], ids=["none", "nan"])
def test_add_expert_rejects_missing_or_non_finite_clips(model, clips):
    with pytest.raises(InvalidArgumentError, match="at least one fake clip"):
        model.add_expert(clips)
    assert len(model.bank.experts) == 2


def test_merging_and_double_wrapping_are_rejected(model):
    with pytest.raises(InvalidArgumentError, match="cannot be merged"):
        model.merge_and_unload()
    with pytest.raises(InvalidArgumentError, match="already holds"), pytest.warns(match="second time|Already found"):
        get_peft_model(model.get_base_model(), RFPromptConfig())


@pytest.mark.parametrize("options", [{"adapter_name": "other"}, {"low_cpu_mem_usage": True}], ids=str)
def test_loading_options_preserve_outputs(model, adapter_directory, options):
    loaded = PeftModel.from_pretrained(tiny.create_backbone(), adapter_directory, **options)
    assert_close(loaded(INPUTS).logits, model(INPUTS).logits, atol=1e-6, rtol=0)
    assert_close(loaded.retention_losses(), model.retention_losses())


def test_saved_config_and_weight_keys(adapter_directory):
    config = PeftConfig.from_pretrained(adapter_directory)
    assert (config.format_version, config.num_experts, config.num_layers, config.head) == (3, 2, 3, "aasist")
    assert all(
        ".rf_prompt_" in key and "default" not in key
        for key in load_file(adapter_directory / "adapter_model.safetensors")
    )


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (lambda weights, key: weights.pop(key), "real is missing"),
        (lambda weights, key: weights.update({key: weights[key][:1]}), "real has shape"),
        (lambda weights, key: weights[key].fill_(torch.nan), "real is not finite"),
        (lambda weights, key: weights.update({key + "2": torch.ones(1)}), "real2 is unexpected"),
    ],
)
def test_mismatched_weights_are_rejected(adapter_directory, corrupt_weights, message):
    path = adapter_directory / "adapter_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    corrupt_weights(weights, "base_model.model.encoder.rf_prompt_bank.real")
    save_file(weights, path)
    with pytest.raises(CheckpointError, match=message):
        PeftModel.from_pretrained(tiny.create_backbone(), adapter_directory)


def test_larger_bank_does_not_load_into_smaller_bank(adapter_directory):
    with pytest.raises(CheckpointError, match="do not fit"):
        get_peft_model(tiny.create_backbone(), RFPromptConfig()).load_adapter(adapter_directory, "default")


def test_newer_format_is_rejected(adapter_directory):
    update_config(adapter_directory, format_version=99, unknown_field=1)
    with pytest.raises(FormatVersionError, match=r"format version 99.*Upgrade"):
        DetectorCheckpoint.resolve(adapter_directory).load_model()


def test_truncated_weights_are_rejected_by_name(adapter_directory):
    path = adapter_directory / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CheckpointError, match=r"adapter_model\.safetensors is truncated"):
        DetectorCheckpoint.resolve(adapter_directory).load_model()


def test_backbone_with_missing_weights_is_rejected(tmp_path):
    tiny.create_backbone().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if "layers.2" not in k}, tmp_path / "model.safetensors")
    assert len(load_backbone(str(tmp_path), num_layers=2).encoder.layers) == 2
    with pytest.raises(CheckpointError, match="lacks 16 weights"):
        load_backbone(str(tmp_path))
