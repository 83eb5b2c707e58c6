"""`normalize_prompts`, which gives prompts the scale of the frames in a post-norm Transformer."""

import pytest
import tiny
import torch
from peft import PeftModel, get_peft_model
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.backbone.encoder import normalize_post_norm_prompts
from rf_prompt_peft.labels import REAL

POST_NORM_FAMILIES = ["wav2vec2", "hubert", "wavlm", "data2vec", "unispeech"]


def create_model(family, **settings):
    return get_peft_model(tiny.create_backbone(family), RFPromptConfig(**settings)).eval()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_only_post_norm_transformers_are_affected(family):
    raw, normalized = (create_model(family, normalize_prompts=value) for value in (False, True))
    inputs = tiny.create_inputs(family)
    assert raw(inputs).logits.equal(normalized(inputs).logits) == (family not in POST_NORM_FAMILIES)


@pytest.mark.parametrize("family", POST_NORM_FAMILIES)
def test_prompts_pass_through_the_layer_norm_of_the_frames(family):
    backbone, layer_inputs, norm_calls = tiny.create_backbone(family), [], []
    for module in backbone.encoder.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.register_forward_hook(lambda _, arguments, output: norm_calls.append((arguments[0], output)))
    for layer in backbone.encoder.layers:
        layer.register_forward_pre_hook(lambda _, arguments: layer_inputs.append((norm_calls[-1][0], arguments[0])))
    backbone(tiny.create_inputs(family))
    unnormalized, expected = map(torch.stack, zip(*layer_inputs, strict=True))
    assert_close(normalize_post_norm_prompts(backbone.encoder, unnormalized), expected)


@pytest.mark.parametrize("normalize_prompts", [False, True])
def test_setting_is_saved(tmp_path, normalize_prompts):
    model, inputs = create_model("wav2vec2", normalize_prompts=normalize_prompts), tiny.create_inputs()
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.create_backbone("wav2vec2"), tmp_path)
    assert_close(loaded(inputs).logits, model(inputs).logits)


def test_distillation_loss_is_zero_for_unchanged_real_prompt():
    settings = {"real_loss": "distillation", "prompt_dropout": 0, "orthogonality_loss_weight": 0}
    model, inputs = create_model("wav2vec2", normalize_prompts=True, **settings), tiny.create_inputs()
    model.add_expert(inputs)
    output = model.train()(inputs, labels=(labels := torch.full((len(inputs),), REAL)))
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))
