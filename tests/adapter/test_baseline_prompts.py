"""The baselines' prompts, and SPD."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForAudioClassification

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.adapter.prompts.base import PromptInputs
from rf_prompt_peft.adapter.prompts.mixture import compute_routing_loss
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.backbone.prefix import attend_with_prefix, create_fixed_prefix
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.labels import FAKE, REAL

KINDS = ["oiso_prompt", "single_prompt", "ka_prompt", "smope"]
INPUTS, LABELS = tiny.create_inputs(), torch.tensor([REAL, FAKE, REAL])


def create_model(prompts, family="xls-r", **settings):
    return get_peft_model(tiny.create_backbone(family), RFPromptConfig(prompts=prompts, **settings)).eval()


def compute_frames(model, inputs=INPUTS, mask=None):
    frozen, mask = encode_frozen(model.backbone, inputs, mask)
    with model.layer.autocast():
        return model.layer.run_prompted(PromptInputs(frozen["frozen_states"], frozen["query"], mask)).frames


def test_prefix_attention_equals_attention_over_concatenated_keys_and_values():
    attention = tiny.create_backbone().encoder.layers[0].attention
    hidden, rows = torch.randn(3, 7, 32), torch.randn(4, 32)
    keys = torch.cat([rows[:2].expand(3, -1, -1), attention.k_proj(hidden)], dim=1)
    values = torch.cat([rows[2:].expand(3, -1, -1), attention.v_proj(hidden)], dim=1)
    heads = [tensor.view(3, -1, 2, 16).transpose(1, 2) for tensor in (attention.q_proj(hidden), keys, values)]
    expected = attention.out_proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
    assert_close(attend_with_prefix(attention, hidden, create_fixed_prefix(rows), None), expected)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("kind", KINDS)
def test_family_is_trained_or_rejected_by_name(kind, family):
    unsupported = {"w2v-bert": "W2V-BERT 2.0", "conformer": "Conformer", "conformer-rotary": "Conformer"}
    unsupported |= {} if kind == "oiso_prompt" else {"wavlm": "WavLM", "wavlm-large": "WavLM"}
    if family in unsupported:
        with pytest.raises(InvalidArgumentError, match=f"{kind} cannot adapt .*{unsupported[family]}. Use another"):
            create_model(kind, family)
        return
    model = create_model(kind, family).train()
    model(tiny.create_inputs(family), labels=LABELS).loss.backward()
    assert all(parameter.grad.any() for parameter in model.layer.prompts.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_frames_are_invariant_to_padding_and_bfloat16(kind):
    model, clip = create_model(kind), INPUTS[:1]
    padded, mask = F.pad(clip, (0, 2700)), F.pad(torch.ones_like(clip), (0, 2700)).long()
    expected = compute_frames(model, clip)
    assert_close(compute_frames(model, padded, mask)[:, : expected.shape[1]], expected, atol=1e-4, rtol=0)
    assert model(padded, mask).logits.isfinite().all()
    speed_up(model, "bfloat16")
    assert F.cosine_similarity(compute_frames(model, clip).flatten(), expected.flatten(), dim=0) > 0.99


def test_unsupported_layer_count_and_head_are_rejected():
    with pytest.raises(InvalidArgumentError, match=r"`num_layers` is 2.*at least 3"):
        create_model("ka_prompt", num_layers=2)
    with pytest.raises(InvalidArgumentError, match=r"`head` is 'own'.*'aasist'"):
        RFPromptConfig(real_loss="distillation", head="own")
    classifier = tiny.create_backbone(auto_class=AutoModelForAudioClassification)
    assert get_peft_model(classifier, RFPromptConfig(prompts="smope")).layer.config.head == "aasist"


def test_oiso_tokens_are_initialized_from_convolution_and_reach_head():
    model = create_model("oiso_prompt")
    assert model.layer.prompts.tokens.equal(
        tiny.create_backbone().encoder.pos_conv_embed.conv.weight[:, 0, 0].expand(5, -1)
    )
    assert compute_frames(model).shape[1] == compute_frames(create_model("none")).shape[1] + 5


def test_single_prefix_reaches_every_layer_and_adds_no_frames():
    model = create_model("single_prompt").train()
    assert compute_frames(model).shape == compute_frames(create_model("none")).shape
    model(INPUTS, labels=LABELS).loss.backward()
    assert model.layer.prompts.prefix.grad.shape == (3, 10, 32)
    assert model.layer.prompts.prefix.grad.any(dim=2).all()


def test_ka_prompt_inherits_from_and_scores_with_closest_key():
    model = create_model("ka_prompt")
    prompts, queries = model.layer.prompts, encode_frozen(model.backbone, INPUTS)[0]["query"]
    assert_close(queries, tiny.create_backbone()(INPUTS).last_hidden_state.mean(dim=1))
    first = compute_frames(model)

    prompts.add_expert(queries[0])
    prompts.task_keys[0].data.copy_(queries[0])
    prompts.task_keys[1].data.copy_(queries[1])
    prompts.experts[1].data += 1
    second = compute_frames(model)
    assert second[0].equal(first[0])
    assert not torch.allclose(second[1], first[1])

    prompts.add_expert(queries[1])
    assert prompts.experts[2].equal(prompts.experts[1])
    assert prompts.task_keys[2].equal(queries[1])
    assert [key.requires_grad for key in prompts.task_keys] == [False, False, True]
    output = model.train()(INPUTS, labels=LABELS)
    key_loss = (1 - F.cosine_similarity(queries, queries[1:2])).mean()
    assert_close(output.loss, F.cross_entropy(output.logits, LABELS) + 0.5 * key_loss)


def test_smope_selects_and_counts_five_experts_per_clip_and_head():
    model = create_model("smope").train()
    mixture = model.layer.prompts
    model(INPUTS[:1], labels=LABELS[:1]).loss.backward()
    assert mixture.expert_values.grad.any(dim=3).sum(dim=2).unique().tolist() == [5]
    model(INPUTS, labels=LABELS)
    model.eval()(INPUTS)
    assert mixture.counts.sum(dim=2).unique().tolist() == [5 * 4]


def test_smope_penalizes_frequent_experts_in_training_and_unused_experts_in_eval():
    mixture, scores = create_model("smope").layer.prompts, torch.arange(25.0).expand(1, 2, 25)
    mixture.counts[..., :5] = 1
    assert sorted(mixture.select_experts(0, scores)[0, 0].tolist()) == [0, 1, 2, 3, 4]
    assert mixture.compute_old_routing_loss() == 0

    mixture.counts[..., 23:] = 9
    mixture.start_task()
    assert mixture.frequent[0, 0].nonzero().flatten().tolist() == [23, 24]
    assert sorted(mixture.train().select_experts(0, scores)[0, 0].tolist()) == [18, 19, 20, 21, 22]

    mixture.expert_keys.data += torch.randn(mixture.expert_keys.shape)
    expected = 0
    for old_keys, new_keys in zip(mixture.old_keys.flatten(0, 1), mixture.expert_keys.flatten(0, 1), strict=True):
        for index in (23, 24):
            expected -= (new_keys @ old_keys[index]).log_softmax(dim=0)[
                (old_keys @ old_keys[index]).topk(5).indices
            ].sum() / 2
    assert_close(mixture.compute_old_routing_loss(), expected)


def test_smope_routing_loss_applies_margin():
    scores = torch.tensor([[[3.0, 1.0, 2.0]]]).expand(4, 2, 3)
    expected = -torch.tensor([3, 1.8, 2.8]).log_softmax(dim=0)[0]
    assert_close(compute_routing_loss(scores, torch.zeros(4, 2, 1, dtype=torch.long)), 2 * expected)


@pytest.mark.parametrize(("family", "layer_count"), [("xls-r", None), ("xls-r", 1), ("wavlm", 2), ("w2v-bert", None)])
def test_spd_updates_only_real_prompt_and_only_for_real_clips(family, layer_count):
    settings = {"real_loss_layers": layer_count, "prompt_dropout": 0, "orthogonality_loss_weight": 0}
    model = create_model("rf_prompt", family, real_loss="distillation", **settings)
    inputs = tiny.create_inputs(family)
    model.add_expert(inputs)

    def run_training_step(labels, weight=1):
        model_copy = copy.deepcopy(model).train()
        model_copy.layer.config.real_loss_weight = weight
        torch.manual_seed(0)
        output = model_copy(inputs, labels=labels)
        output.loss.backward()
        gradients = {name: p.grad for name, p in model_copy.named_parameters() if p.grad is not None}
        return (output.loss - F.cross_entropy(output.logits, labels)).item(), gradients

    assert run_training_step(LABELS)[0] == pytest.approx(0, abs=1e-6)
    before = model(inputs, output_hidden_states=True).hidden_states[1:]
    model.bank.real.data += torch.randn(model.bank.real.shape)
    after = model(inputs, output_hidden_states=True).hidden_states[1:]
    means = [torch.stack(states)[:layer_count, LABELS == REAL].mean(dim=2) for states in (before, after)]

    (loss, gradients), (_, unregularized) = run_training_step(LABELS), run_training_step(LABELS, weight=0)
    assert loss == pytest.approx((1 - F.cosine_similarity(*means, dim=2)).mean().item(), abs=1e-6)
    assert [name.split(".")[-1] for name in unregularized if not unregularized[name].equal(gradients[name])] == [
        "real"
    ]
    assert run_training_step(torch.full((3,), FAKE))[0] == 0


def test_smope_loss_includes_both_routing_losses(monkeypatch):
    model = create_model("smope").train()
    monkeypatch.setattr("rf_prompt_peft.adapter.prompts.mixture.compute_routing_loss", lambda *_: torch.tensor(1e5))
    monkeypatch.setattr(model.layer.prompts, "compute_old_routing_loss", lambda: torch.tensor(2e5))
    outputs = model(INPUTS, labels=LABELS)
    assert_close(outputs.loss - F.cross_entropy(outputs.logits, LABELS), torch.tensor(3.0))
