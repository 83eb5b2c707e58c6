"""Degraded copies in `train`, `learn` and `study`."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
from run_files import read_files, read_results, read_task_statistics, sum_weights

from rf_prompt_cli import main
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.methods import Sequential
from rf_prompt_peft.studies import run as study_run

pytestmark = pytest.mark.usefixtures("no_report")

COPIES = "--augmentation_copies", 2, "--augmentations", "noise", "reverb"
TRANSFORM = "def add_hiss(samples, rng):\n    return samples + 0.1 * rng.normal(size=len(samples))\n"


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return tiny.write_dataset(tmp_path_factory.mktemp("dataset"), tasks=1, sizes=(6, 2, 2))


@pytest.fixture
def train(dataset, tiny_backbone):
    def run_train(output_dir, *options):
        options = "--method", "memory", "--cache_dir", "cache", *options
        return main(tiny.build_train_command(dataset, tiny_backbone, output_dir, *options))

    return run_train


def test_copies_are_seeded_cached_weighted_and_only_for_training(train, monkeypatch):
    calls, degrade = [], Augmentation.degrade_samples
    monkeypatch.setattr(Augmentation, "degrade_samples", lambda *args: calls.append(args) or degrade(*args))
    assert train("first", *COPIES, "--augmentation_weight", 0.5) == 0 and len(calls) == 12
    assert train("cached", *COPIES, "--augmentation_weight", 0.5) == 0 and len(calls) == 12
    assert train("uncached", *COPIES, "--augmentation_weight", 0.5, "--cache_max_gb", 0) == 0
    assert train("reseeded", *COPIES, "--augmentation_weight", 0.5, "--seed", 1) == 0
    first, cached, uncached, reseeded = (
        read_files(f"{n}/adapter") for n in ("first", "cached", "uncached", "reseeded")
    )
    assert first == cached == uncached != reseeded
    tasks = read_task_statistics("first/adapter")
    assert (sum_weights(tasks), sum_weights(tasks, "dev")) == ([4.5, 4.5], [1, 1])


def test_learn_augments_by_default(tiny_backbone):
    options = *tiny.write_recordings("."), "--model_name_or_path", str(tiny_backbone)
    assert main(["learn", *options, "--name=new", "--output_dir=out", "--precision=float32"]) == 0
    real_weight, fake_weight = sum_weights(read_task_statistics("out"))
    assert real_weight == fake_weight > 10


def test_weights_reach_loss_and_interrupted_run_resumes_exactly(train, monkeypatch):
    options = *COPIES, "--augmentation_weight", 0.5, "--method", "sequential", "--per_device_train_batch_size", 18
    assert train("uninterrupted", *options) == 0
    batches = []

    def record_and_interrupt(self, model, inputs, outputs):
        batches.append((inputs, outputs))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return outputs.loss

    monkeypatch.setattr(Sequential, "loss", record_and_interrupt)
    assert train("out", *options) == 130
    shutil.rmtree("cache")
    assert train("out", *options) == 0 and len(batches) == 3
    assert read_files("out/adapter") == read_files("uninterrupted/adapter")

    inputs, outputs = batches[0]
    weights, losses = inputs["example_weights"], F.cross_entropy(outputs.logits, inputs["labels"], reduction="none")
    assert sorted(weights.tolist()) == [0.25] * 12 + [1] * 6
    torch.testing.assert_close(outputs.loss, (weights * losses).sum() / 9)


def test_own_transform_may_move_but_not_change(train, tmp_path, capsys):
    references = {}
    for name, code in (("original", TRANSFORM), ("moved", TRANSFORM), ("edited", TRANSFORM.replace("0.1", "0.2"))):
        Path(name).mkdir()
        Path(name, "own.py").write_text(code)
        references[name] = f"{tmp_path / name}/own.py:add_hiss"
    Path("run.yaml").write_text(f"augmentation_copies: 1\naugmentations: ['{references['moved']}']")
    assert train("out", "--augmentation_copies", 1, "--augmentations", references["original"]) == 0
    assert train("from-file", "--config", "run.yaml", "--cache_max_gb", 0) == 0
    assert train("other", "--augmentation_copies", 1, "--augmentations", references["edited"]) == 0
    assert read_files("out/adapter") == read_files("from-file/adapter") != read_files("other/adapter")

    Path("out/results.json").unlink()
    assert train("out", "--augmentation_copies", 1, "--augmentations", references["edited"]) == 1
    assert "augmentation was" in capsys.readouterr().err
    assert train("out", "--config", "run.yaml") == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("augmentation_copies: -1", "--augmentation_copies is -1"),
        ("augmentation_weight: 0", "--augmentation_weight is 0"),
        ("augmentation_weight: .nan", "--augmentation_weight is nan"),
        ("augmentations: noise", "--augmentation_copies is 0"),
        ("{augmentation_copies: 1, augmentations: nose}", "no transform 'nose'. Choose from"),
        ("{augmentation_copies: 1, augmentations: [1]}", "must be a list of names"),
        ("{augmentation_copies: 1, augmentations: 'absent.py:add_hiss'}", "absent.py does not exist"),
    ],
)
def test_invalid_options_are_rejected_before_any_output(train, capsys, options, message):
    Path("run.yaml").write_text(options)
    assert train("out", "--config", "run.yaml") == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.slow
def test_study_repeats_with_new_options_and_seeded_splits(tiny_backbone, monkeypatch, capsys):
    tiny.write_recordings("data", count=5, seconds=5)
    rows = "{copies: {augmentation_copies: 1, augmentations: [noise, reverb]}, windows: {all_windows: true}}"
    Path("study.yaml").write_text(f"rows: {rows}\nseeds: [1, 2]")
    command = ["study", "study.yaml", "--dataset=data", "--output_dir=out", "--method=memory", "--precision=float32"]
    command += [f"--model_name_or_path={tiny_backbone}", "--disable_tqdm"]
    assert main(command) == 0
    first, second = (read_results(f"out/copies/seed-{seed}")["settings"] for seed in (1, 2))
    assert first["dataset_digest"] != second["dataset_digest"]
    assert first["augmentation"]["transforms"] == ["noise", "reverb"]

    monkeypatch.setattr(study_run, "run_continual", None)
    assert main(command) == 0
    # Only the samples after the first window change.
    for path in Path("data").rglob("*.wav"):
        path.write_bytes(path.read_bytes()[:-16_000] + bytes(16_000))
    assert main(command) == 1 and "speech_digest was" in capsys.readouterr().err
