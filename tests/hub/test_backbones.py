"""Backbone repositories on the mock Hub: revisions, and weights in other formats."""

import io
import json
from types import SimpleNamespace

import loopback_hub
import pytest
import tiny
import torch
from formats import make
from fresh_process import run_steps
from safetensors.torch import load, save, save_file

from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.errors import CheckpointError, InvalidArgumentError

# The thread's function is replaced, because it would contact the real conversion service.
COUNT_CONVERSIONS = """
import threading
from unittest import mock
from transformers import AutoModel
from rf_prompt_peft.backbone.loading import load_backbone

with mock.patch("transformers.modeling_utils.auto_conversion") as convert:
    for load_model in (load_backbone, AutoModel.from_pretrained):
        load_model("me/pickled")
        for thread in threading.enumerate():
            if "auto_conversion" in thread.name:
                thread.join()
        print(convert.call_count)
"""

INTERRUPT_TRAINING = """
from unittest import mock
from rf_prompt_cli import main
from rf_prompt_peft.training import TaskTrainer

def save_and_interrupt(trainer, *args):
    save_checkpoint(trainer, *args)
    raise KeyboardInterrupt

save_checkpoint = TaskTrainer._save_checkpoint
with mock.patch.object(TaskTrainer, "_save_checkpoint", save_and_interrupt):
    print(*map(main, {commands}))
"""
UPDATE_REPOSITORY = """
from huggingface_hub import upload_file

upload_file(path_or_fileobj="updated.safetensors", path_in_repo="model.safetensors", repo_id="me/updated")
"""


@pytest.fixture(scope="module")
def scenario(low_frame_rate_backbone, tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("backbones")
    files = {path.name: path.read_bytes() for path in low_frame_rate_backbone.iterdir()}
    weights, pickled = load(files["model.safetensors"]), io.BytesIO()
    torch.save(weights, pickled)
    backbone = loopback_hub.Repo(private=False, files=files)
    backbone.refs["v1"] = backbone.refs["main"]
    updated_weights = save({name: -tensor for name, tensor in weights.items()})
    backbone.commit(files | {"model.safetensors": updated_weights})
    (directory / "updated.safetensors").write_bytes(updated_weights)

    def build_train_command(location, output_dir):
        return tiny.build_train_command(tiny_dataset, location, output_dir, "--method", "sequential", "--max_steps", 1)

    def build_score_command(*options):
        return ["score", "run/adapter", str(tiny_dataset / "t1/eval-0.wav"), "--first_window", *options]

    def build_push_command(name, location):
        return ["push", str(make.HERE / "v2/run/adapter"), "--hub_model_id", f"me/{name}", "--base_model", location]

    recordings = tiny.write_recordings(directory / "speech")
    resumed_commands = {
        "resumed train": build_train_command("me/updated", "resumed"),
        "resumed branch": build_train_command("me/updated@main", "branch"),
        "resumed learn": tiny.build_learn_command(
            "new", "relearned", *recordings, "--method", "sequential", "--model_name_or_path", "me/updated"
        ),
    }
    steps = {
        "train": build_train_command("me/backbone@v1", "run"),
        "learn": tiny.build_learn_command("new", "learned", *recordings, "--model_name_or_path", "me/backbone@v1"),
        "recorded": build_score_command(),
        "same id": build_score_command("--model_name_or_path", "me/backbone"),
        "updated": build_score_command("--model_name_or_path", "me/backbone@main"),
        "absent": build_train_command("me/backbone@v9", "unused"),
        "push latest": build_push_command("latest", "me/backbone"),
        "push tag": build_push_command("tagged", "me/backbone@v1"),
        "push tag again": build_push_command("tagged", "me/backbone@v1"),
        "push other commit": build_push_command("tagged", "me/backbone@main"),
        "push absent": build_push_command("unused", "me/backbone@v9"),
        "interrupt": INTERRUPT_TRAINING.format(commands=list(resumed_commands.values())),
        "update": UPDATE_REPOSITORY,
        **resumed_commands,
        "conversions": COUNT_CONVERSIONS,
    }
    with loopback_hub.serve() as hub:
        pickled_files = {"config.json": files["config.json"], "pytorch_model.bin": pickled.getvalue()}
        hub.repos |= {"me/backbone": backbone, "me/pickled": loopback_hub.Repo(private=False, files=pickled_files)}
        hub.repos["me/updated"] = loopback_hub.Repo(private=False, files=files)
        environment = hub.get_environment(directory / "home") | {"DISABLE_SAFETENSORS_CONVERSION": "0"}
        outcomes = run_steps(steps, directory, environment)
    return SimpleNamespace(outcomes=outcomes, repos=hub.repos, refs=backbone.refs, directory=directory)


def parse_backbone(config_text):
    config = json.loads(config_text)
    return config["base_model_name_or_path"], config["revision"]


@pytest.mark.parametrize(("step", "adapter"), [("train", "run/adapter"), ("learn", "learned")])
def test_chosen_revision_is_recorded_as_commit(scenario, step, adapter):
    assert scenario.outcomes[step].status == 0, scenario.outcomes[step].err
    config_text = (scenario.directory / adapter / "adapter_config.json").read_text()
    assert parse_backbone(config_text) == ("me/backbone", scenario.refs["v1"])


@pytest.mark.parametrize(
    ("step", "adapter"),
    [("resumed train", "resumed/adapter"), ("resumed branch", "branch/adapter"), ("resumed learn", "relearned")],
)
def test_run_resumed_in_first_task_keeps_its_commit(scenario, step, adapter):
    assert scenario.outcomes["interrupt"].out.split()[-3:] == ["130"] * 3
    assert scenario.outcomes[step].status == 0, scenario.outcomes[step].err
    first_commit, _ = scenario.repos["me/updated"].commits
    config_text = (scenario.directory / adapter / "adapter_config.json").read_text()
    assert parse_backbone(config_text) == ("me/updated", first_commit)


def test_import_records_commit(shared, tmp_path):
    files = {path.name: path.read_bytes() for path in (shared / "golden/backbone").iterdir()}
    command = ["import", str(shared / "golden/best_dev_B2.pt"), "--model_name_or_path", "me/backbone"]
    with loopback_hub.serve() as hub:
        hub.repos["me/backbone"] = backbone = loopback_hub.Repo(private=False, files=files)
        steps = {"import": [*command, "--output_dir", "adapter"]}
        outcome = run_steps(steps, tmp_path, hub.get_environment(tmp_path / "home"))["import"]
    assert outcome.status == 0, outcome.err
    config_text = (tmp_path / "adapter/adapter_config.json").read_text()
    assert parse_backbone(config_text) == ("me/backbone", backbone.refs["main"])


def test_recorded_commit_is_loaded_unless_another_revision_is_given(scenario):
    assert [scenario.outcomes[step].status for step in ("recorded", "same id", "updated")] == [0, 0, 1]
    assert "weights" in scenario.outcomes["updated"].err


@pytest.mark.parametrize("step", ["absent", "push absent"])
def test_missing_revision_is_reported(scenario, step):
    assert "me/backbone cannot be loaded: it has no revision 'v9'" in scenario.outcomes[step].err
    assert "me/unused" not in scenario.repos


def test_push_records_commit_of_base_model(scenario):
    for name, revision in (("me/latest", "main"), ("me/tagged", "v1")):
        config_text = scenario.repos[name].files["adapter_config.json"]
        assert parse_backbone(config_text) == ("me/backbone", scenario.refs[revision])
    assert scenario.outcomes["push tag again"].status == 0
    assert "tags never move" in scenario.outcomes["push other commit"].err


def test_pickled_weights_start_conversion_thread_only_in_stock_call(scenario):
    assert scenario.outcomes["conversions"].out.split() == ["0", "1"]


def test_directory_name_may_contain_at_sign_but_has_no_revisions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "model@v1"):
        tiny.create_backbone().save_pretrained(name)
    assert load_backbone("model@v1").name_or_path == str(tmp_path / "model@v1")
    with pytest.raises(InvalidArgumentError, match="model is a directory, which has no revisions"):
        load_backbone("model@v2")


@pytest.mark.parametrize(
    ("weight_name", "message"),
    [
        ("m_ssl.model.post_extract_proj.weight", r"is a fairseq model.*'m_ssl\.model\.post_extract_proj\.weight'"),
        ("feature_projection.projection.weight", "lacks .* weights.* Download it again"),
    ],
)
def test_fairseq_weights_are_distinguished_from_incomplete_weights(tmp_path, weight_name, message):
    tiny.create_backbone().config.save_pretrained(tmp_path)
    save_file({weight_name: torch.ones(32, 8)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load_backbone(str(tmp_path))
