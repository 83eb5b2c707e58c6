"""The LoRA baseline, against a model that peft adapts by itself."""

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCTC

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError
from rf_prompt_peft.labels import FAKE, REAL

INPUTS, LABELS = tiny.create_inputs(), torch.tensor([REAL, FAKE, REAL])


def get_lora_weights(model):
    return {name.partition("layers.")[2]: weight for name, weight in model.named_parameters() if ".lora_" in name}


def create_model(family="xls-r", **settings):
    """Return a LoRA model with random B matrices, because their initial zeros would hide a missing update."""
    model = get_peft_model(tiny.create_backbone(family), RFPromptConfig(prompts="lora", **settings))
    for weight in get_lora_weights(model).values():
        torch.nn.init.normal_(weight, std=0.1)
    return model.eval()


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if "wavlm" not in name])
def test_head_input_equals_output_of_stock_lora(family):
    model, inputs, head_inputs = create_model(family, lora_rank=2, lora_alpha=6), tiny.create_inputs(family), []
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "v_proj", "linear_q", "linear_v"])
    stock = get_peft_model(tiny.create_backbone(family), config).eval()
    assert get_lora_weights(stock).keys() == get_lora_weights(model).keys()
    for name, weight in get_lora_weights(stock).items():
        weight.data.copy_(get_lora_weights(model)[name])
    model.layer.head.register_forward_pre_hook(lambda _, arguments: head_inputs.append(arguments[0]))
    model(inputs)
    assert_close(head_inputs[0], stock(inputs).last_hidden_state)


def test_wavlm_and_memory_are_rejected():
    with pytest.raises(InvalidArgumentError, match="lora cannot adapt WavLM"):
        create_model("wavlm")
    with pytest.raises(InvalidArgumentError, match="requires frozen layers"):
        create_model(memory=True)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["xls-r", "w2v-bert"])
def test_speed_up_preserves_gradients_of_lora_weights(family, precision):
    model, inputs = create_model(family, num_layers=2), tiny.create_inputs(family)

    def compute_gradient():
        gradients = torch.autograd.grad(model(inputs, labels=LABELS).loss, list(get_lora_weights(model).values()))
        assert len(gradients) == 2 * 2 * 2
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected = compute_gradient()
    speed_up(model, precision)
    assert (compute_gradient() - expected).norm() < {"float32": 1e-3, "bfloat16": 0.5}[precision] * expected.norm()
    assert all(weight.dtype == torch.float32 for weight in get_lora_weights(model).values())


@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCTC])
@pytest.mark.parametrize("options", [{}, {"adapter_name": "other"}, {"low_cpu_mem_usage": True}], ids=str)
def test_saved_adapter_reproduces_logits(tmp_path, auto_class, options):
    model, base = create_model(), tiny.create_backbone(auto_class=auto_class)
    model.save_pretrained(tmp_path)
    base.base_model.load_state_dict(tiny.create_backbone().state_dict())
    assert_close(PeftModel.from_pretrained(base, tmp_path, **options)(INPUTS).logits, model(INPUTS).logits)


def test_missing_lora_weight_is_rejected(tmp_path):
    create_model().save_pretrained(tmp_path)
    weights = {key: value.clone() for key, value in load_file(tmp_path / "adapter_model.safetensors").items()}
    del weights["base_model.model.encoder.base_layer.layers.1.attention.v_proj.lora_B.weight"]
    save_file(weights, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"v_proj\.lora_B\.weight is missing"):
        PeftModel.from_pretrained(tiny.create_backbone(), tmp_path)


def test_inactive_lora_adapters_have_no_effect(tmp_path):
    references = {"shallow": create_model(num_layers=2), "deep": create_model(lora_rank=3)}
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig()).eval()
    prompted_logits, base_output = model(INPUTS).logits, tiny.create_backbone()(INPUTS).last_hidden_state
    for name, reference in references.items():
        reference.save_pretrained(tmp_path / name)
        model.load_adapter(tmp_path / name, name)
    assert_close(model(INPUTS).logits, prompted_logits)
    assert not any(weight.requires_grad for weight in get_lora_weights(model).values())

    model.save_pretrained(tmp_path / "all")
    assert not any("lora" in key for key in load_file(tmp_path / "all/adapter_model.safetensors"))
    for name, reference in references.items():
        model.set_adapter(name)
        assert_close(model(INPUTS).logits, reference(INPUTS).logits)
        assert_close(*(load_file(path / name / "adapter_model.safetensors") for path in (tmp_path, tmp_path / "all")))
    with model.disable_adapter():
        assert_close(model(INPUTS).last_hidden_state, base_output)

    model.delete_adapter("shallow")
    assert_close(model(INPUTS).logits, references["deep"](INPUTS).logits)
    assert not any(".shallow." in name for name in model.state_dict())
    assert_close(model.unload().state_dict(), tiny.create_backbone().state_dict())
