"""The contract that the adapter fulfills on every encoder family."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import AutoPeftModel, PeftModel, get_peft_model
from recipe import Recipe
from torch.testing import assert_close
from transformers import AutoModelForAudioClassification, AutoModelForCTC

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.backbone.kernels.attention import MATMUL_ATTENTION, enable_matmul_attention
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.labels import FAKE, REAL

LABELS = torch.tensor([REAL, FAKE, FAKE])
# One family for each way of injecting prompts, for behavior that depends on nothing else in the architecture.
representative_families = pytest.mark.parametrize("family", ["xls-r", "wavlm", "w2v-bert"])


@pytest.fixture(params=tiny.FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def inputs(family):
    return tiny.create_inputs(family)


def create_model(base, inputs, **settings):
    """Return a model in its second task, with perturbed prompts so that no loss term is zero."""
    model = get_peft_model(base, RFPromptConfig(**settings))
    model.add_expert(inputs)
    with torch.no_grad():
        for prompt in (model.bank.real, model.bank.experts[-1]):
            prompt += 0.1 * torch.randn_like(prompt)
    return model.eval()


@pytest.fixture
def model(family, inputs):
    return create_model(tiny.create_backbone(family), inputs)


def compute_gradients(model, inputs):
    model.zero_grad()
    (model(inputs, labels=LABELS).loss + model.bank.compute_penalty()).backward()
    return [model.bank.real.grad, model.bank.experts[-1].grad]


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_logits_and_gradients_match_reference_recipe(family, model, inputs):
    recipe = Recipe(tiny.create_backbone(family), model).eval()
    recipe.compute_loss(inputs, LABELS).backward()
    assert_close(model(inputs).logits, recipe(inputs), atol=1e-5, rtol=1e-4)
    assert_close(compute_gradients(model, inputs), [recipe.real.grad, recipe.new_expert.grad], atol=1e-5, rtol=1e-3)


def test_training_updates_only_real_prompt_new_expert_and_head(family, inputs):
    model = create_model(tiny.create_backbone(family).train(), inputs).train()
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, weight_decay=0.1)
    model(inputs, labels=LABELS).loss.backward()
    optimizer.step()

    updated = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    bank = "base_model.model.encoder.rf_prompt_bank.default"
    assert updated == {f"{bank}.real", f"{bank}.experts.1"} | {name for name in before if "rf_prompt_head" in name}


def test_backbone_is_deterministic_in_train_mode(family, inputs):
    model = create_model(tiny.create_backbone(family, layerdrop=0.5), inputs, prompt_dropout=0.0)
    eval_states = model(inputs, output_hidden_states=True).hidden_states
    assert_close(model.train()(inputs, output_hidden_states=True).hidden_states, eval_states)
    assert [tuple(state.shape) for state in eval_states] == [(3, 12, 32)] * 4


@representative_families
def test_save_and_load(family, model, inputs, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.create_backbone(family), tmp_path)
    assert_close(loaded(inputs).logits, model(inputs).logits, atol=1e-6, rtol=0)
    assert_close(loaded.retention_losses(), model.retention_losses())
    assert not any(parameter.requires_grad for parameter in loaded.parameters())


@representative_families
def test_auto_peft_model_restores_num_layers(family, inputs, tmp_path):
    base = tiny.create_backbone(family)
    base.save_pretrained(tmp_path / "base")
    model = create_model(type(base).from_pretrained(tmp_path / "base"), inputs, num_layers=2)
    model.save_pretrained(tmp_path / "adapter")
    output = AutoPeftModel.from_pretrained(tmp_path / "adapter")(inputs, output_hidden_states=True)
    assert_close(output.logits, model(inputs).logits)
    assert len(output.hidden_states) == 3


def test_disable_and_unload_restore_base_model(family, inputs):
    base = tiny.create_backbone(family)
    expected, keys, labels = base(inputs).last_hidden_state, list(base.state_dict()), base.config.id2label
    model = create_model(base, inputs, num_layers=2)
    logits = model(inputs).logits
    assert model.config.id2label == {0: "real", 1: "fake"}

    with model.disable_adapter():
        assert_close(model(inputs).last_hidden_state, expected)
    assert_close(model(inputs).logits, logits, atol=0, rtol=0)
    assert [expert.requires_grad for expert in model.bank.experts] == [False, True]

    unloaded = model.unload()
    assert_close(unloaded(inputs).last_hidden_state, expected)
    assert (list(unloaded.state_dict()), unloaded.config.id2label) == (keys, labels)
    assert not any("forward" in vars(module) for module in unloaded.modules())


@representative_families
def test_different_backbone_of_same_shape_is_rejected(family, model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="Load the backbone it was trained on"):
        PeftModel.from_pretrained(tiny.create_backbone(family, seed=1), tmp_path)


def test_half_precision_backbone_is_accepted(family, model, inputs, tmp_path):
    model.save_pretrained(tmp_path)
    half = PeftModel.from_pretrained(tiny.create_backbone(family).bfloat16(), tmp_path)
    last, expected = (each(inputs, output_hidden_states=True).hidden_states[-1] for each in (half, model))
    assert (last.dtype, half.bank.real.dtype) == (torch.bfloat16, torch.float32)
    assert compute_relative_error(last.detach(), expected.detach()) < 0.1


def test_matmul_attention_matches_default_attention(family, model, inputs):
    if family.startswith("wavlm"):
        pytest.skip("WavLM does not use transformers' attention interface")
    expected = model(inputs).logits, *compute_gradients(model, inputs)
    enable_matmul_attention(model.backbone)
    assert_close((model(inputs).logits, *compute_gradients(model, inputs)), expected, atol=1e-5, rtol=1e-3)


@representative_families
def test_deep_copy_is_independent(model, inputs):
    model_copy, logits = copy.deepcopy(model), model(inputs).logits
    model_copy.add_expert(inputs)
    assert not model_copy(inputs).logits.equal(logits)
    assert_close(model(inputs).logits, logits, atol=0, rtol=0)
    assert (model.active_peft_config.num_experts, model_copy.active_peft_config.num_experts) == (2, 3)


@representative_families
def test_activation_checkpointing_preserves_gradients(model, inputs):
    def compute_training_gradients():
        torch.manual_seed(0)
        return compute_gradients(model.train(), inputs)

    expected, calls = compute_training_gradients(), []
    model.activation_checkpointing_enable()
    model.layer.base_layer.layers[0].final_layer_norm.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(compute_training_gradients(), expected)
    assert len(calls) == 2


@pytest.mark.parametrize(("attention", "is_stable"), [("eager", False), (None, True)])
def test_unprompted_encoder_matches_transformers(family, inputs, attention, is_stable):
    """data2vec-audio and the Conformers must ignore `do_stable_layer_norm`, as transformers does."""
    base = tiny.create_backbone(family, attn_implementation=attention, do_stable_layer_norm=is_stable)
    mask = torch.ones(inputs.shape[:2], dtype=torch.long)
    mask[0, inputs.shape[1] // 2 :] = 0
    expected = base(inputs, attention_mask=mask).last_hidden_state
    model = get_peft_model(base, RFPromptConfig(prompts="none"))
    assert_close(encode_frozen(model.backbone, inputs, mask)[0]["frozen_states"], expected)


@pytest.mark.parametrize("attention", ["eager", MATMUL_ATTENTION, None])
def test_padding_is_masked(family, inputs, attention):
    attention = "eager" if family.startswith("wavlm") else attention
    model = create_model(
        tiny.create_backbone(family, attn_implementation=attention, feat_extract_norm="layer"), inputs
    )
    length = inputs.shape[1] * 2 // 3
    mask = torch.ones(inputs.shape[:2], dtype=torch.long)
    mask[0, length:] = 0
    padded = model(inputs, attention_mask=mask, output_hidden_states=True)
    assert_close(padded.logits[1:], model(inputs[1:]).logits, atol=1e-5, rtol=1e-4)
    assert_close(model.routing_weights(inputs, mask)[:1], model.routing_weights(inputs[:1, :length]))
    # These families' own convolutions read into the padding.
    if family not in ("data2vec", "conformer", "conformer-rotary"):
        unpadded = model(inputs[:1, :length], output_hidden_states=True).hidden_states[-1]
        assert_close(padded.hidden_states[-1][:1, : unpadded.shape[1]], unpadded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("auto_class", "labels", "head"),
    [(AutoModelForAudioClassification, LABELS, "classifier"), (AutoModelForCTC, LABELS[:, None] + 1, "lm_head")],
)
def test_task_model_keeps_and_trains_own_head(family, inputs, tmp_path, auto_class, labels, head):
    base = tiny.create_backbone(family, auto_class, final_dropout=0.0)
    base_logits = base(inputs).logits
    model = create_model(base, inputs, prompt_dropout=0.0)
    task_loss = model(inputs, labels=labels).loss
    output = model.train()(inputs, labels=labels)
    assert output.logits.shape == base_logits.shape and not output.logits.allclose(base_logits)
    assert_close(output.loss, task_loss + model.bank.compute_penalty())

    output.loss.backward()
    assert getattr(base, head).modules_to_save.default.weight.grad.any()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.create_backbone(family, auto_class), tmp_path)
    assert_close(loaded(inputs).logits, model.eval()(inputs).logits)
    assert_close(
        loaded.unload().base_model(inputs).last_hidden_state,
        tiny.create_backbone(family, auto_class).base_model(inputs)[0],
    )


@representative_families
def test_detector_loads_on_task_model(family, model, inputs, tmp_path):
    model.save_pretrained(tmp_path)
    task_model = tiny.create_backbone(family, AutoModelForCTC)
    task_model.base_model.load_state_dict(tiny.create_backbone(family).state_dict())
    assert_close(PeftModel.from_pretrained(task_model, tmp_path)(inputs).logits, model(inputs).logits)


@pytest.mark.parametrize(
    ("family", "has_onednn"),
    [*((name, True) for name in tiny.FAMILIES), *((name, False) for name in ("wav2vec2", "wavlm", "w2v-bert"))],
)
def test_speed_up_preserves_outputs_and_gradients(model, inputs, has_onednn, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)

    def compute_frames_and_gradient(model):
        output = model(inputs, output_hidden_states=True)
        assert output.logits.dtype == torch.float32
        frames = output.hidden_states[-1]
        return frames.detach(), *torch.autograd.grad(frames[..., 0].sum(), model.bank.real)

    expected_tensors = compute_frames_and_gradient(model)
    for precision, tolerance in (("float32", 1e-4), ("bfloat16", 0.1)):
        optimized = copy.deepcopy(model)
        speed_up(optimized, precision)
        for actual, expected in zip(compute_frames_and_gradient(optimized), expected_tensors, strict=True):
            assert compute_relative_error(actual, expected) < tolerance, precision
        assert {parameter.dtype for parameter in optimized.parameters() if parameter.requires_grad} == {torch.float32}


@pytest.mark.parametrize("family", ["xls-r"])
def test_only_speed_up_splits_batch_into_clips(model, inputs):
    batch_sizes = []
    first_layer = model.backbone.feature_extractor.conv_layers[0]
    first_layer.register_forward_pre_hook(lambda _, arguments: batch_sizes.append(len(arguments[0])))
    model(inputs)
    speed_up(model, "float32")
    model(inputs)
    assert batch_sizes == [3, 1, 1, 1]

    queries = F.normalize(torch.randn(16, 32))
    assert model.bank(queries).equal(torch.cat([model.bank(query[None]) for query in queries], dim=1))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["xls-r"])
def test_unoptimized_model_exports_with_dynamic_batch_size(model, inputs):
    batch = torch.export.ShapesCollection()
    batch[inputs] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(model, (inputs,), dynamic_shapes=batch).module()
    larger_batch = tiny.create_inputs(batch=5)
    assert_close(exported(larger_batch).logits, model(larger_batch).logits)
