"""The contract of every method, tested through the commands."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.methods import METHODS
from rf_prompt_peft.training import TaskTrainer

pytestmark = pytest.mark.usefixtures("no_report")

CUSTOM_METHOD = f"{Path(__file__).parents[2] / 'examples/own_method.py'}:MeanAnchor"
CASES = {name: ["--method", name] for name in METHODS}
CASES |= {"spd": ["--real_loss", "distillation"], "own": ["--method", CUSTOM_METHOD]}
# One method with gradient state, one whose adapter grows and one custom method are unmarked.
CASES_WITH_SLOW_MARKS = [
    case if case in ("rego", "ka_prompt", "own") else pytest.param(case, marks=pytest.mark.slow) for case in CASES
]


@pytest.fixture(scope="module")
def train(tiny_dataset, low_frame_rate_backbone):
    return lambda output_dir, *options: main(
        tiny.build_train_command(tiny_dataset, low_frame_rate_backbone, output_dir, *options)
    )


@pytest.fixture(scope="module")
def get_run(train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")

    def get_or_train_run(case):
        assert (directory / case).exists() or train(directory / case, *CASES[case]) == 0
        return directory / case

    return get_or_train_run


def read_tensors(adapter):
    files = sorted(adapter.glob("*.safetensors"))
    return {key.split("rf_prompt_")[-1]: value for file in files for key, value in load_file(file).items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def assert_detector_reproduces_scores(run):
    table = pd.read_csv(run / "scores.csv")
    results = Detector.from_pretrained(run / "adapter", precision="float32").score(
        table.path.tolist(), first_window=True
    )
    assert [result.score for result in results] == pytest.approx(table.score.tolist(), abs=1e-3)


def learn_new_task(detector, directory, *options):
    recordings = tiny.write_recordings(directory)
    return main(tiny.build_learn_command("new", directory / "new", detector, *recordings, *options))


@pytest.mark.parametrize("case", CASES)
def test_saved_detector_reproduces_run_scores(case, get_run):
    assert_detector_reproduces_scores(get_run(case))


@pytest.mark.parametrize("case", CASES_WITH_SLOW_MARKS)
def test_interrupted_run_equals_uninterrupted_run(case, get_run, train, tmp_path, monkeypatch):
    run = get_run(case)
    save_checkpoint, interrupted_steps = TaskTrainer._save_checkpoint, []

    def save_and_interrupt(trainer, *args):
        save_checkpoint(trainer, *args)
        interrupted_steps.append(trainer.state.global_step)
        raise KeyboardInterrupt

    # The run is interrupted after every epoch, and so also between a task's last epoch and `after_task`.
    with monkeypatch.context() as patch:
        patch.setattr(TaskTrainer, "_save_checkpoint", save_and_interrupt)
        while (status := train(tmp_path / "resumed", *CASES[case])) == 130:
            assert len(interrupted_steps) <= 4
    assert (status, len(interrupted_steps)) == (0, {"memory": 0, "joint": 2}.get(case, 4))
    assert_identical(read_tensors(tmp_path / "resumed/adapter"), read_tensors(run / "adapter"))


@pytest.mark.parametrize("case", CASES_WITH_SLOW_MARKS)
def test_saved_detector_learns_new_task_with_augmentation(case, get_run, tmp_path):
    run, augmentation = get_run(case), ("--augmentation_copies", 1, "--augmentations", "noise")
    assert learn_new_task(run / "adapter", tmp_path, *augmentation, *CASES[case] * (case == "own")) == 0
    before, after = (
        json.loads((directory / "history.json").read_text()) for directory in (run / "adapter", tmp_path / "new")
    )
    assert (after["method"], len(after["tasks"])) == (before["method"], len(before["tasks"]) + 1)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_weight_of_copies_changes_every_methods_detector(case, train, tmp_path):
    options = *CASES[case], "--num_train_epochs", 1, "--augmentation_copies", 1, "--augmentations", "noise"
    for weight in ("0.1", "1"):
        assert train(tmp_path / weight, *options, "--augmentation_weight", weight) == 0
    low, high = (pd.read_csv(tmp_path / weight / "scores.csv").score.tolist() for weight in ("0.1", "1"))
    assert low != pytest.approx(high, rel=1e-4)


@pytest.mark.slow
def test_ranks_end_with_identical_state(tiny_dataset, low_frame_rate_backbone, tmp_path):
    commands = {
        case: tiny.build_train_command(
            tiny_dataset, low_frame_rate_backbone, tmp_path / case, *options, "--num_train_epochs", 1
        )
        for case, options in CASES.items()
    }
    launch = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"
    process = subprocess.run(
        [sys.executable, *launch, Path(__file__).with_name("distributed_program.py"), tmp_path, json.dumps(commands)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    for case in CASES:
        assert_identical(*(torch.load(tmp_path / f"{case}-{rank}.pt", weights_only=True) for rank in (0, 1)))
        assert_detector_reproduces_scores(tmp_path / case)
    # Two tasks of eight clips, and each clip selects five experts.
    assert read_tensors(tmp_path / "smope/adapter")["bank.counts"].sum(dim=2).unique().tolist() == [2 * 8 * 5]


def test_head_only_methods_differ_only_from_second_task(get_run):
    def read_classifier_bytes(case, task):
        return read_tensors(get_run(case) / task / "adapter")["head.classifier.weight"].numpy().tobytes()

    cases = ["sequential", "ewc", "lwf", "owm", "rawm", "rwm", "rego", "own"]
    assert len({(get_run(case) / "task-1/scores.csv").read_bytes() for case in cases}) == 1
    assert len({read_classifier_bytes(case, "task-2") for case in cases}) == len(cases)


def test_sequential_prompt_equals_rf_prompt_without_retention(get_run, train, tmp_path):
    assert_identical(*(read_tensors(get_run(case) / "task-1/adapter") for case in ("rf_prompt", "sequential_prompt")))
    assert train(tmp_path, "--real_loss_weight", 0, "--inherit_expert", "false", "--orthogonality_loss_weight", 0) == 0
    assert_identical(read_tensors(tmp_path / "adapter"), read_tensors(get_run("sequential_prompt") / "adapter"))


def test_smope_stores_previous_task_keys(get_run):
    first, last = (read_tensors(get_run("smope") / task / "adapter") for task in ("task-1", "task-2"))
    assert last["bank.old_keys"].equal(first["bank.expert_keys"])
    assert last["bank.frequent"].any() and not first["bank.frequent"].any()


def test_shared_prompts_keep_their_shape(get_run):
    for case in ("single_prompt", "smope"):
        first, last = (read_tensors(get_run(case) / task / "adapter") for task in ("task-1", "task-2"))
        assert {key: value.shape for key, value in first.items()} == {key: value.shape for key, value in last.items()}


def test_lora_tunes_same_matrices_in_every_task(get_run):
    first, last = (read_tensors(get_run("lora") / task / "adapter") for task in ("task-1", "task-2"))
    keys = [key for key in last if ".lora_" in key]
    assert (len(keys), first.keys()) == (3 * 2 * 2, last.keys())
    assert all(first[key].any() and not first[key].equal(last[key]) for key in keys)


def test_joint_equals_sequential_on_merged_tasks(get_run, tiny_dataset, low_frame_rate_backbone, tmp_path):
    (tmp_path / "one/task").mkdir(parents=True)
    for split in ("train.csv", "dev.csv", "eval.csv"):
        tables = {task: pd.read_csv(task / split) for task in sorted(tiny_dataset.iterdir())}
        rows = pd.concat(table.assign(audio_path=f"{task}/" + table.audio_path) for task, table in tables.items())
        rows.to_csv(tmp_path / "one/task" / split, index=False)
    command = tiny.build_train_command(tmp_path / "one", low_frame_rate_backbone, tmp_path / "out")
    assert main([*command, "--method", "sequential"]) == 0
    assert_identical(read_tensors(tmp_path / "out/adapter"), read_tensors(get_run("joint") / "adapter"))

    results = json.loads((get_run("joint") / "results.json").read_text())
    by_task = [results["eval"]["by_task"][name]["eer"] for name in ("t1", "t2")]
    assert (results["eer_matrix"], results["average_forgetting"]) == ([by_task], None)


def test_oiso_trains_only_tokens_and_last_layer_after_first_task(get_run):
    first, last = (read_tensors(get_run("oiso_prompt") / task / "adapter") for task in ("task-1", "task-2"))
    changed = {key for key in first if not first[key].equal(last[key])}
    statistics = {key for key in changed if "running_" in key or "num_batches" in key}
    assert statistics
    assert changed - statistics == {"bank.tokens", "head.classifier.weight", "head.classifier.bias"}


def test_ka_prompt_freezes_earlier_keys_and_prefixes(get_run):
    first, last = (read_tensors(get_run("ka_prompt") / task / "adapter") for task in ("task-1", "task-2"))
    for name in ("bank.experts", "bank.task_keys"):
        assert last[f"{name}.0"].equal(first[f"{name}.0"])
        assert not last[f"{name}.1"].equal(first[f"{name}.0"])


def test_final_layer_norm_defaults_to_reference_and_can_be_overridden(get_run, train, tmp_path):
    def read_final_layer_norm(run):
        return json.loads((run / "adapter/adapter_config.json").read_text())["final_layer_norm"]

    cases = "rf_prompt", "sequential_prompt", "sequential", "single_prompt"
    assert [read_final_layer_norm(get_run(case)) for case in cases] == [False, False, True, True]
    assert train(tmp_path, "--method", "single_prompt", "--final_layer_norm", "false") == 0
    assert not read_final_layer_norm(tmp_path)
    assert (tmp_path / "scores.csv").read_text() != (get_run("single_prompt") / "scores.csv").read_text()


@pytest.mark.parametrize("case", ["spd", "smope", "ka_prompt", "lora"])
def test_activation_checkpointing_gives_identical_weights(case, get_run, train, tmp_path):
    assert train(tmp_path, *CASES[case], "--activation_checkpointing") == 0
    assert_identical(read_tensors(tmp_path / "adapter"), read_tensors(get_run(case) / "adapter"))


@pytest.mark.parametrize("case", ["ewc", "rego", "rawm", "own"])
def test_learn_rejects_detector_without_method_state(case, get_run, tmp_path, capsys):
    shutil.copytree(get_run(case) / "adapter", tmp_path / "copy", ignore=shutil.ignore_patterns("method.*"))
    assert learn_new_task(tmp_path / "copy", tmp_path, *CASES[case]) == 1
    assert "lacks method.safetensors" in capsys.readouterr().err


def test_method_file_named_by_detector_is_not_executed(get_run, tmp_path, monkeypatch, capsys):
    assert json.loads((get_run("own") / "adapter/history.json").read_text())["method"] == "own_method.py:MeanAnchor"
    monkeypatch.chdir(tmp_path)
    Path("own_method.py").write_text("open('ran', 'w').close()")
    assert learn_new_task(get_run("own") / "adapter", tmp_path) == 1
    assert "--method" in capsys.readouterr().err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("peft.LoraConfig()", "LoraConfig, but only RFPromptConfig"),
        ("None", "NoneType, but only RFPromptConfig"),
        ("RFPromptConfig(head='own')", "head='own', but a run"),
    ],
)
def test_unsupported_adapter_config_is_rejected(config, cause, train, low_frame_rate_backbone, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import peft\nfrom rf_prompt_peft import RFPromptConfig\nfrom rf_prompt_peft.methods import Method\n"
        f"class Mine(Method):\n    def adapter_config(self, settings):\n        return {config}\n"
    )
    options = "--method", f"{tmp_path}/mine.py:Mine", "--precision", "auto"
    assert train(tmp_path / "run", *options) == 1
    assert learn_new_task(f"--model_name_or_path={low_frame_rate_backbone}", tmp_path, *options) == 1
    assert capsys.readouterr().err.count(f"Mine.adapter_config returned {cause}") == 2


def test_run_rejects_edited_method_file(get_run, train, tmp_path, capsys):
    run = get_run("own")
    shutil.copy(CUSTOM_METHOD.rpartition(":")[0], tmp_path)
    assert train(run, "--method", tmp_path / "own_method.py:MeanAnchor") == 0
    (tmp_path / "own_method.py").write_text((tmp_path / "own_method.py").read_text().replace("0.1", "0.2"))
    assert train(run, "--method", tmp_path / "own_method.py:MeanAnchor") == 1
    assert "method_digest" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "message"),
    [("missing.py:Mine", "missing.py does not exist"), (CUSTOM_METHOD + "s", "has no class MeanAnchors")],
)
def test_error_names_missing_method_file_or_class(method, message, train, tmp_path, capsys):
    assert train(tmp_path, "--method", method) == 1
    assert message in capsys.readouterr().err
