"""Resuming after faults at specific points, which random fault injection would rarely hit."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import soundfile
import tiny
import torch
from run_files import read_files, read_results
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.methods import RFPrompt
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.training import run as run_module

WEIGHTS_NAME = "adapter_model.safetensors"


pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny.write_dataset(tmp_path_factory.mktemp("dataset"), tasks=1, sizes=(4, 2, 2))


@pytest.fixture(scope="module")
def train(dataset, tiny_backbone):
    """Three epochs of two steps."""
    base_options = "--num_train_epochs", 3, "--per_device_train_batch_size", 2, "--num_layers", 1, "--disable_tqdm"
    return lambda output_dir, *options: main(
        tiny.build_train_command(dataset, tiny_backbone, output_dir, *base_options, *options)
    )


@pytest.fixture(scope="module")
def uninterrupted_run(train, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    assert train(directory) == 0
    return directory


@pytest.fixture(scope="module")
def interrupted_run(train, tmp_path_factory):
    """A run that was interrupted in its third epoch."""
    directory = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        patch_step(patch, 5, raise_interrupt)
        assert train(directory) == 130
    return directory


def raise_interrupt(*_):
    raise KeyboardInterrupt


def patch_step(monkeypatch, step_number=None, action=None):
    """Call `action(model)` after that optimizer step, and return the list of the steps taken."""
    steps = []

    def after_step(self, model):
        steps.append(len(steps) + 1)
        if len(steps) == step_number:
            action(model)

    monkeypatch.setattr(RFPrompt, "after_step", after_step)
    return steps


def list_checkpoints(directory):
    return sorted(path.name for path in directory.glob("checkpoints/task-1/*"))


def test_finished_run_has_no_temporary_files(uninterrupted_run):
    adapter = ["adapter/adapter_config.json", f"adapter/{WEIGHTS_NAME}", "adapter/history.json"]
    task = [*adapter, "results.json", "scores.csv"]
    assert set(read_files(uninterrupted_run)) == {"run.json", *task, *(f"task-1/{name}" for name in task)}


def test_locked_directory_is_rejected(train, uninterrupted_run, tmp_path, monkeypatch):
    def assert_locked(_):
        with (
            pytest.raises(OutputError, match="Another command is writing to"),
            RunDirectory(tmp_path).acquire_lock({}),
        ):
            pass

    steps = patch_step(monkeypatch, 1, assert_locked)
    assert (train(tmp_path), len(steps)) == (0, 6)
    assert read_files(tmp_path) == read_files(uninterrupted_run)


@pytest.mark.parametrize("name", ["rng_state.pth", "optimizer.pt", WEIGHTS_NAME, "trainer_state.json"])
def test_incomplete_checkpoint_falls_back_to_previous_one(
    train, interrupted_run, uninterrupted_run, tmp_path, monkeypatch, name
):
    shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "checkpoints/task-1/checkpoint-4" / name
    file.unlink() if name == "rng_state.pth" else os.truncate(file, file.stat().st_size // 2)
    steps = patch_step(monkeypatch)
    assert (train(tmp_path), len(steps)) == (0, 4)
    assert read_files(tmp_path) == read_files(uninterrupted_run)


def test_rotation_keeps_best_and_latest_regardless_of_mtime(train, interrupted_run, tmp_path, monkeypatch):
    shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    latest = tmp_path / "checkpoints/task-1/checkpoint-4"
    os.utime(latest, (2**32, 2**32))
    state = json.loads((latest / "trainer_state.json").read_text())
    next(entry for entry in state["log_history"] if "eval_eer" in entry)["eval_eer"] = -1
    best = {"best_metric": -1, "best_global_step": 2, "best_model_checkpoint": "moved/checkpoint-2"}
    (latest / "trainer_state.json").write_text(json.dumps(state | best))
    monkeypatch.setattr(RFPrompt, "after_task", raise_interrupt)
    assert train(tmp_path, "--save_total_limit", 1) == 130
    assert list_checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-6"]


def test_resume_after_final_mid_epoch_step_takes_no_step(train, tmp_path, monkeypatch):
    steps = patch_step(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(RFPrompt, "after_task", raise_interrupt)
        assert train(tmp_path, "--max_steps", 3) == 130
    assert (train(tmp_path, "--max_steps", 3), steps) == (0, [1, 2, 3])


@pytest.mark.parametrize("fault", ["loss", "last update"])
def test_divergence_keeps_last_finite_checkpoint(train, interrupted_run, tmp_path, monkeypatch, capsys, fault):
    def make_loss_infinite(_):
        # The gradients and the weights stay finite.
        monkeypatch.setattr(RFPrompt, "loss", lambda self, model, inputs, outputs: outputs.loss + torch.inf)

    if fault == "loss":
        patch_step(monkeypatch, 5, make_loss_infinite)
    else:
        patch_step(monkeypatch, 6, lambda model: model.bank.real.data.fill_(torch.nan))
    assert train(tmp_path) == 1
    assert "diverged: by step 6 of task 1" in capsys.readouterr().err
    assert list_checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    kept = (
        load_file(directory / "checkpoints/task-1/checkpoint-4" / WEIGHTS_NAME)
        for directory in (tmp_path, interrupted_run)
    )
    torch.testing.assert_close(*kept, atol=0, rtol=0)


def test_checkpoint_is_synced_before_rename(train, tmp_path, monkeypatch):
    synced, unsynced, replace = set(), {}, Path.replace

    def record_and_replace(source, target):
        if target.name.startswith("checkpoint-"):
            unsynced[target.name] = [path for path in (source, *source.iterdir()) if path.stat().st_ino not in synced]
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(Path, "replace", record_and_replace)
    monkeypatch.setattr(RFPrompt, "after_task", raise_interrupt)
    assert train(tmp_path, "--num_train_epochs", 1) == 130
    assert unsynced == {"checkpoint-2": []}


def test_interrupted_cleanup_is_resumed(train, interrupted_run, uninterrupted_run, tmp_path, monkeypatch):
    shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "_remove_checkpoints", raise_interrupt)
        assert (train(tmp_path), train(tmp_path)) == (130, 130)
    assert (tmp_path / "results.json").exists() and list_checkpoints(tmp_path)
    assert train(tmp_path) == 0 and read_files(tmp_path) == read_files(uninterrupted_run)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda task: tiny.write_clip(task / "dev-0.wav", 0, seed=99), "the dev split of t1 has other audio"),
        (
            lambda task: replace_text(task / "train.csv", "train-0.wav,0", "train-0.wav,1"),
            "train split of t1 has other rows",
        ),
        (lambda task: replace_text(task / "train.csv", "t1-train-3,train-3.wav,1\n", ""), "t1 had 4 clips and has 3"),
        (lambda task: task.rename(task.with_name("calls")), "the tasks were t1 and are calls"),
    ],
)
def test_changed_dataset_error_names_the_split(train, dataset, interrupted_run, tmp_path, capsys, change, message):
    before = read_files(interrupted_run)
    change(shutil.copytree(dataset, tmp_path / "dataset") / "t1")
    assert train(interrupted_run, "--dataset", tmp_path / "dataset") == 1
    error = capsys.readouterr().err
    assert message in error and "eval split" not in error and read_files(interrupted_run) == before


def test_setting_missing_from_older_run_counts_as_default(train, uninterrupted_run, tmp_path, capsys):
    shutil.copytree(uninterrupted_run, tmp_path, dirs_exist_ok=True)
    stored = json.loads((tmp_path / "run.json").read_text())
    del stored["settings"]["real_loss"], stored["settings"]["dataset_parts"]
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert (train(tmp_path), train(tmp_path, "--real_loss", "distillation")) == (0, 1)
    assert "real_loss was anchor and is distillation" in capsys.readouterr().err


@pytest.fixture
def run_on_copied_backbone(tiny_backbone, train, tmp_path, monkeypatch):
    """A run that was interrupted in its first task, on a backbone in `tmp_path / "old"`."""
    shutil.copytree(tiny_backbone, tmp_path / "old")
    with monkeypatch.context() as patch:
        patch_step(patch, 5, raise_interrupt)
        assert train(tmp_path / "run", "--model_name_or_path", tmp_path / "old") == 130
    return tmp_path / "run"


def test_resume_accepts_moved_backbone_and_rejects_other_weights(
    train, run_on_copied_backbone, uninterrupted_run, tmp_path, capsys
):
    (tmp_path / "old").rename(tmp_path / "new")
    other = tiny.create_backbone(**tiny.LOW_FRAME_RATE)
    other.feature_projection.projection.weight.data.neg_()
    other.save_pretrained(tmp_path / "other")
    assert train(run_on_copied_backbone, "--model_name_or_path", tmp_path / "other") == 1
    assert "a backbone with other weights" in capsys.readouterr().err
    assert train(run_on_copied_backbone, "--model_name_or_path", tmp_path / "new") == 0
    assert (
        read_files(run_on_copied_backbone / "adapter")[WEIGHTS_NAME]
        == read_files(uninterrupted_run / "adapter")[WEIGHTS_NAME]
    )


def test_transient_read_error_removes_no_checkpoint(train, interrupted_run, tmp_path, monkeypatch):
    def raise_io_error(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("rf_prompt_peft.checkpoint.detector_checkpoint.safe_open", raise_io_error)
    assert (train(tmp_path), list_checkpoints(tmp_path)) == (1, list_checkpoints(interrupted_run))


def test_checkpoint_without_method_state_is_incomplete(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "stage_task", raise_interrupt)
        assert train(tmp_path, "--method", "owm") == 130
    (tmp_path / "checkpoints/task-1/checkpoint-6/method.safetensors").unlink()
    assert train(tmp_path, "--method", "owm") == 0


def test_best_step_between_saves_is_saved(train, tmp_path, monkeypatch):
    eers = itertools.cycle([5, 1, 3, 3, 3, 3])
    monkeypatch.setattr("rf_prompt_peft.training.trainer._compute_dev_metrics", lambda _: {"eer": next(eers)})
    by_steps = "--eval_strategy", "steps", "--save_strategy", "steps", "--eval_steps", 1
    for steps in (1, 6):
        assert train(tmp_path / str(steps), *by_steps, "--save_steps", steps) == 0
    assert read_results(tmp_path / "6")["training"][0]["best_epoch"] == 1
    assert read_files(tmp_path / "1/adapter") == read_files(tmp_path / "6/adapter")


def test_task_archive_is_not_counted_as_task(train, interrupted_run, tmp_path):
    shutil.copytree(interrupted_run, tmp_path, dirs_exist_ok=True)
    (tmp_path / "task-1.tar").touch()
    assert train(tmp_path) == 0


@pytest.mark.parametrize("option", [("--learning_rate", 0.5), ("--num_layers", 99)])
def test_invalid_option_is_rejected_before_audio_is_read(train, interrupted_run, tmp_path, monkeypatch, option):
    monkeypatch.setattr(run_module, "check_first_windows", None)
    assert train(interrupted_run if "--learning_rate" in option else tmp_path, *option) == 1


def test_short_and_silent_files_are_listed(train, tiny_dataset, tmp_path, capsys):
    silent, short, *_ = sorted(shutil.copytree(tiny_dataset, tmp_path / "data").rglob("*.wav"))
    soundfile.write(silent, [0.0] * 16_000, 16_000)
    soundfile.write(short, [0.1, -0.1, 0.1], 16_000)
    assert train(tmp_path / "run", "--dataset", tmp_path / "data", "--method", "memory") == 0
    assert "2 audio files" in (stderr := capsys.readouterr().err)
    assert str(silent) in stderr and str(short) in stderr
