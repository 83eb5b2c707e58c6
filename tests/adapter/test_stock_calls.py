"""Stock peft calls, and the files that they and the commands save."""

import os
import stat
import warnings

import pytest
import tiny
from peft import get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForAudioClassification

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig


@pytest.fixture(params=[0o022, 0o077], ids=oct)
def expected_mode(request):
    """Set the umask, and yield the mode of a new file under it."""
    previous_umask = os.umask(request.param)
    yield 0o666 & ~request.param
    os.umask(previous_umask)


def get_file_modes(directory):
    return {stat.S_IMODE(path.stat().st_mode) for path in directory.rglob("*") if path.is_file()}


def test_save_pretrained_follows_umask(tmp_path, expected_mode):
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig())
    model.add_adapter("other", RFPromptConfig())
    model.save_pretrained(tmp_path)
    assert get_file_modes(tmp_path) == {expected_mode}


def test_commands_and_detector_follow_umask(tiny_backbone, tmp_path, expected_mode):
    run, unlearned, copy = (tmp_path / name for name in ("run", "unlearned", "copy"))
    recordings = tiny.write_recordings(tmp_path / "audio")
    options = "--method", "memory", "--model_name_or_path", tiny_backbone
    assert main(tiny.build_learn_command("first", tmp_path / "first", *recordings, *options)) == 0
    recordings = tiny.write_recordings(tmp_path / "audio", seed=1)
    assert main(tiny.build_learn_command("second", run, tmp_path / "first", *recordings)) == 0
    assert main(["unlearn", str(run), "--name", "second", "--output_dir", str(unlearned)]) == 0
    assert get_file_modes(run) == get_file_modes(unlearned) == {expected_mode}

    # Earlier releases saved the weights with this mode.
    (run / "adapter_model.safetensors").chmod(0o600)
    Detector.from_pretrained(run).save_pretrained(copy)
    assert (copy / "method.safetensors").exists() and get_file_modes(copy) == {expected_mode}


def test_score_rejects_classifier_adapter_with_remedy(tmp_path, capsys):
    classifier = tiny.create_backbone(auto_class=AutoModelForAudioClassification)
    get_peft_model(classifier, RFPromptConfig()).save_pretrained(tmp_path / "adapter")
    tiny.write_clip(tmp_path / "clip.wav", 0, seed=0)
    assert main(["score", str(tmp_path / "adapter"), str(tmp_path / "clip.wav")]) == 1
    message = capsys.readouterr().err
    assert f"{tmp_path / 'adapter'} is not a detector" in message and "PeftModel.from_pretrained" in message


def test_saving_config_alone_keeps_mode_of_weights(tmp_path):
    get_peft_model(tiny.create_backbone(), RFPromptConfig()).save_pretrained(tmp_path)
    (weights := tmp_path / "adapter_model.safetensors").chmod(0o400)
    RFPromptConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert stat.S_IMODE(weights.stat().st_mode) == 0o400


@pytest.mark.parametrize("adapter_name", ["other", "memory", "def"])
def test_load_adapter_reports_no_missing_keys(tmp_path, adapter_name):
    config, inputs = RFPromptConfig(prompts="none", head="none", memory=True), tiny.create_inputs()
    saved, model = (get_peft_model(tiny.create_backbone(), config).eval() for _ in range(2))
    saved.layer.memory.weight.normal_()
    model.layer.memory.weight.normal_()
    saved.save_pretrained(tmp_path)
    default_logits = model(inputs).logits
    with warnings.catch_warnings(action="error"):
        assert not model.load_adapter(tmp_path, adapter_name).missing_keys
    assert_close(model(inputs).logits, default_logits)
    model.set_adapter(adapter_name)
    assert_close(model(inputs).logits, saved(inputs).logits)
