"""Import of the authors' checkpoints, and reference values for the complete forward pass."""

import argparse
import json

import numpy as np
import pytest
import tiny
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModel

from rf_prompt_cli import main
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.audio import read_window
from rf_prompt_peft.checkpoint import DetectorCheckpoint


@pytest.fixture
def golden(shared):
    return shared / "golden"


@pytest.fixture
def checkpoint(golden):
    return torch.load(golden / "best_dev_B2.pt", weights_only=True)


def run_import(checkpoint, backbone, directory):
    path = directory / "checkpoint.pt"
    torch.save(checkpoint, path)
    output_dir = directory / "adapter"
    return main(["import", str(path), "--model_name_or_path", str(backbone), "--output_dir", str(output_dir)])


@pytest.mark.parametrize("is_optimized", [False, True], ids=["unoptimized", "optimized"])
def test_outputs_match_reference_values(golden, checkpoint, tmp_path, is_optimized):
    assert run_import(checkpoint, golden / "backbone", tmp_path) == 0
    base = AutoModel.from_pretrained(golden / "backbone")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    if is_optimized:
        speed_up(model, "float32")
    expected = json.loads((golden / "expected.json").read_text())
    windows = torch.tensor(np.stack([read_window(golden / "audio" / name) for name in expected.pop("files")]))

    output, terms = model(windows, labels=torch.tensor(expected.pop("labels"))), model.retention_losses()
    (output.loss + terms["real"] + 0.1 * terms["orthogonality"]).backward()
    actual = {
        "logits": output.logits,
        "routing_weights": model.routing_weights(windows),
        "cross_entropy": output.loss,
        "real_loss": terms["real"],
        "orthogonality_loss": terms["orthogonality"],
        "real_prompt_grad_norm": model.bank.real.grad.norm(),
        "last_expert_grad_norm": model.bank.experts[-1].grad.norm(),
    }
    assert_close(actual, {name: torch.tensor(value) for name, value in expected.items()}, atol=1e-4, rtol=0)


def test_training_arguments_are_converted(golden, checkpoint, tmp_path):
    checkpoint["args"] |= {"prompt_joint_mode": "uniform", "prompt_no_shared_real": True}
    checkpoint["args"]["prompt_router_temperature"] = 0.5
    del checkpoint["model_state"]["prompt_encoder"]["real_prompt"]
    checkpoint["model_state"]["prompt_encoder"]["retired_feature"] = torch.ones(1)
    assert run_import(checkpoint, golden / "backbone", tmp_path) == 0
    config = DetectorCheckpoint.resolve(tmp_path / "adapter").load_model().active_peft_config
    assert (config.routing, config.routing_temperature, config.num_real_tokens) == ("uniform", 0.5, 0)


def test_head_without_prompts_uses_final_layer_norm(golden, checkpoint, tmp_path):
    checkpoint["model_state"] = {"kind": "frozen_backbone", "w2vaasist": checkpoint["model_state"]["w2vaasist"]}
    assert run_import(checkpoint, golden / "backbone", tmp_path) == 0
    model, inputs = DetectorCheckpoint.resolve(tmp_path / "adapter").load_model(), torch.randn(2, 8000)
    assert_close(model(inputs).logits, model.layer.head(AutoModel.from_pretrained(golden / "backbone")(inputs)[0]))


@pytest.mark.parametrize(
    ("modify_checkpoint", "message"),
    [
        (lambda saved: saved["model_state"].update(kind="full_model"), "Its kind is 'full_model'"),
        (lambda saved: saved["args"].update(prompt_joint_mode="concat"), "prompt_joint_mode is 'concat'"),
        (lambda saved: saved["args"].update(ssl_backbone="wavlm"), "trained on a wavlm model with 3 layers"),
        (lambda saved: saved["model_state"]["w2vaasist"].pop("pos_S"), "spectral_positions"),
        (lambda saved: saved.pop("model_state"), "unexpected structure"),
        (lambda saved: saved.update(args=argparse.Namespace()), "more than tensors and plain values"),
    ],
)
def test_unsupported_checkpoint_is_rejected(golden, checkpoint, tmp_path, capsys, modify_checkpoint, message):
    modify_checkpoint(checkpoint)
    assert run_import(checkpoint, golden / "backbone", tmp_path) == 1
    error = capsys.readouterr().err
    assert message in error and "checkpoint.pt" in error
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(
    ("family", "ssl_backbone", "message"),
    [
        ("wav2vec2", "xlsr", "skips the LayerNorm"),
        ("wavlm-large", "wavlm", "applies the final LayerNorm"),
        ("wavlm", "wavlm", None),
        ("w2v-bert", "w2vbert", None),
    ],
)
def test_prompts_are_rejected_where_authors_forward_pass_differs(
    checkpoint, tmp_path, capsys, family, ssl_backbone, message
):
    backbone, head = tmp_path / "backbone", checkpoint["model_state"]["w2vaasist"]
    tiny.create_backbone(family, hidden_size=head["LL.weight"].shape[1]).save_pretrained(backbone)
    checkpoint["args"]["ssl_backbone"] = ssl_backbone
    assert run_import(checkpoint, backbone, tmp_path) == (1 if message else 0)
    if message:
        assert message in capsys.readouterr().err
        checkpoint["model_state"] = {"kind": "frozen_backbone", "w2vaasist": head}
        assert run_import(checkpoint, backbone, tmp_path) == 0


def test_existing_adapter_is_not_overwritten(golden, checkpoint, tmp_path, capsys):
    assert [run_import(checkpoint, golden / "backbone", tmp_path) for _ in range(2)] == [0, 1]
    assert str(tmp_path / "adapter") in capsys.readouterr().err
