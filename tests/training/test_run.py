"""`rf-prompt train`, from the command line to the files."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from datasets import Audio, Dataset, DatasetDict
from peft import AutoPeftModel
from run_files import read_files, read_results
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.audio import read_window
from rf_prompt_peft.calibration import fit_calibration
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.methods import RFPrompt
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.training import ContinualArguments, RunArguments, run_continual

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def train(tiny_dataset, tiny_backbone, tmp_path):
    def run_train(*options, output_name="out", dataset=tiny_dataset):
        return main(tiny.build_train_command(dataset, tiny_backbone, tmp_path / output_name, *options))

    return run_train


def read_weights(directory):
    saved = load_file(directory / "adapter" / "adapter_model.safetensors")
    return {key.partition("rf_prompt_")[2]: value for key, value in saved.items()}


def have_equal_weights(first, second):
    first, second = read_weights(first), read_weights(second)
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def snapshot_files(directory):
    return read_files(directory), {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_results_match_each_tasks_scores(finished_run):
    results = read_results(finished_run)
    tables = [pd.read_csv(finished_run / task / "scores.csv") for task in ("task-1", "task-2")]
    matrix = [[100 * equal_error_rate(rows.score, rows.label) for _, rows in t.groupby("task")] for t in tables]
    assert (results["tasks"], results["full_eer_matrix"]) == (["t1", "t2"], matrix)
    assert results["eer_matrix"] == [matrix[0][:1], matrix[1]]
    assert results["average_eer"] == pytest.approx(np.mean(matrix[1]))
    assert results["pooled_eer"] == 100 * equal_error_rate(tables[1].score, tables[1].label)
    assert results["average_forgetting"] == pytest.approx(max(0, matrix[1][0] - matrix[0][0]))
    assert (results["seed"], results["settings"]["weight_decay"]) == (2026, 5e-4)
    assert results["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert not (finished_run / "checkpoints").exists()


def test_reloaded_adapter_reproduces_scores(finished_run):
    table = pd.read_csv(finished_run / "scores.csv")
    logits = AutoPeftModel.from_pretrained(finished_run / "adapter")(
        torch.tensor(np.stack([*map(read_window, table.path)]))
    )[0]
    config = json.loads((finished_run / "adapter" / "adapter_config.json").read_text())
    scores = config["score_scale"] * (logits[:, 0] - logits[:, 1]) + config["score_offset"]
    assert scores.tolist() == pytest.approx(table.score.tolist(), abs=1e-4)


def test_calibration_is_fitted_on_dev_splits_of_all_tasks_so_far(finished_run, tiny_dataset):
    clips = [clip for task in load_tasks(tiny_dataset) for clip in task.dev]
    detector = Detector.from_pretrained(finished_run / "adapter", precision="float32")
    config = detector.model.layer.config
    scores = np.array([result.score for result in detector.score([clip.path for clip in clips], first_window=True)])
    differences, labels = (scores - config.score_offset) / config.score_scale, np.array([c.label for c in clips])
    actual = pytest.approx((config.score_scale, config.score_offset), rel=1e-3, abs=1e-3)
    assert fit_calibration(differences, labels, []) == actual
    assert fit_calibration(differences[4:], labels[4:], []) != actual


def test_second_task_keeps_first_expert_frozen(finished_run):
    first, second = read_weights(finished_run / "task-1"), read_weights(finished_run / "task-2")
    assert second["bank.experts.0"].equal(first["bank.experts.0"])
    assert second["bank.bases"][1].equal(first["bank.experts.0"]) and second["bank.anchor"].equal(first["bank.real"])
    assert not any(second[key].equal(first[key]) for key in ("bank.real", "head.classifier.weight"))
    assert have_equal_weights(finished_run, finished_run / "task-2")


def test_learning_rate_follows_cosine_by_epoch(train, tmp_path):
    assert train("--num_train_epochs", 3, "--gradient_accumulation_steps", 2, "--per_device_train_batch_size", 3) == 0
    expected = [1e-6 + (1e-3 - 1e-6) * (1 + math.cos(math.pi * epoch / 3)) / 2 for epoch in range(3)]
    for task in read_results(tmp_path / "out")["training"]:
        assert [epoch["learning_rate"] for epoch in task["epochs"]] == pytest.approx(expected)


def test_finished_run_is_not_modified(finished_run, tiny_dataset, tiny_backbone, capsys):
    before = snapshot_files(finished_run)
    assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, finished_run)) == 0
    output = capsys.readouterr().out
    assert output.startswith("EER % after task") and "Forgetting" in output
    assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, finished_run, "--num_fake_tokens", 3)) == 1
    assert "num_fake_tokens was 5 and is 3" in capsys.readouterr().err
    assert snapshot_files(finished_run) == before


@pytest.mark.parametrize("interrupted_step", [1, 3, 7])
def test_resumed_run_equals_uninterrupted_run(finished_run, train, tmp_path, monkeypatch, interrupted_step):
    counter = iter(range(1, 100))

    def raise_interrupt(self, model):
        if next(counter) == interrupted_step:
            raise KeyboardInterrupt

    monkeypatch.setattr(RFPrompt, "after_step", raise_interrupt)
    assert (train(), train()) == (130, 0)
    assert next(counter) == 10, "only the interrupted epoch is repeated"
    assert have_equal_weights(tmp_path / "out", finished_run)
    assert read_results(tmp_path / "out")["training"] == read_results(finished_run)["training"]


def test_moved_run_ends_with_best_epoch(train, tmp_path, monkeypatch):
    def raise_interrupt(self, lesson):
        raise KeyboardInterrupt

    # The last epoch cannot have both the highest and the lowest dev loss.
    for is_greater in ("true", "false"):
        options = "--metric_for_best_model", "loss", "--greater_is_better", is_greater, "--num_train_epochs", 3
        assert train(*options, output_name=is_greater) == 0
        if read_results(tmp_path / is_greater)["training"][0]["best_epoch"] < 3:
            (tmp_path / is_greater).rename(tmp_path / "uninterrupted")
            break
    with monkeypatch.context() as patch:
        patch.setattr(RFPrompt, "after_task", raise_interrupt)
        assert train(*options) == 130
    (tmp_path / "out").rename(tmp_path / "moved")
    assert train(*options, output_name="moved") == 0
    assert have_equal_weights(tmp_path / "moved", tmp_path / "uninterrupted")


def test_changed_audio_under_same_ids_is_rejected(finished_run, tiny_dataset, tiny_backbone, tmp_path, capsys):
    dataset = shutil.copytree(tiny_dataset, tmp_path / "dataset")
    assert main(tiny.build_train_command(dataset, tiny_backbone, finished_run)) == 0
    tiny.write_clip(dataset / "t2/eval-0.wav", 0, seed=99)
    assert main(tiny.build_train_command(dataset, tiny_backbone, finished_run)) == 1
    assert "dataset_digest was" in capsys.readouterr().err


@pytest.mark.parametrize("max_gb", [0, 1e-4], ids=["no cache", "partial cache"])
def test_cache_does_not_change_weights(finished_run, train, tmp_path, max_gb):
    assert train("--cache_dir", tmp_path / "cache", "--cache_max_gb", max_gb) == 0
    sizes = [path.stat().st_size for path in tmp_path.glob("cache/*")]
    assert sum(sizes) <= max_gb * 1e9 and bool(sizes) == bool(max_gb)
    assert have_equal_weights(tmp_path / "out", finished_run)


def test_command_line_overrides_config_file(train, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "weight_decay: 1e-2\nlearning_rate: 5\ninherit_expert: false\nunique_fakes: 2\nrouting: uniform"
        "\nlogging_strategy: no\nadam_beta1:\nbf16: true\nremove_unused_columns: true"
    )
    assert train("--config", config, "--activation_checkpointing", "--dataloader_num_workers", 1) == 0
    settings = read_results(tmp_path / "out")["settings"]
    names = "weight_decay", "learning_rate", "inherit_expert", "unique_fakes", "routing", "precision"
    assert [settings[name] for name in names] == [1e-2, 1e-3, False, 2, "uniform", "float32"]
    assert not read_weights(tmp_path / "out")["bank.bases"].any()


def test_prepared_protocol_trains(train, tiny_dataset, tmp_path):
    tables = {path: pd.read_csv(path) for path in tiny_dataset.glob("*/*.csv")}
    pool = pd.concat(
        table.assign(
            audio_path=[str(path.parent / name) for name in table.audio_path],
            dataset="noise",
            split=path.stem,
            generator=np.where(table.label, f"hum-{path.parent.name}", "-"),
            mechanism=np.where(table.label, path.parent.name, "-"),
        )
        for path, table in tables.items()
    )
    pool.to_csv(tmp_path / "pool.csv", index=False)
    root = "--data_root", str(tiny_dataset)
    assert main(["prepare", "--pool", str(tmp_path / "pool.csv"), *root, "--output_dir", str(tmp_path / "data")]) == 0
    assert train("--protocol", "rami", *root, dataset=tmp_path / "data") == 0
    assert len(read_results(tmp_path / "out")["eval"]["by_generator"]) == 2


def test_audiofolder_and_dataset_dict_train_with_sampled_dev_split(train, full_frame_rate_backbone, tmp_path):
    splits = {}
    for seed, (split, count) in enumerate((("train", 10), ("test", 3))):
        tiny.write_recordings(tmp_path / "calls" / split, seed, count)
        paths = sorted((tmp_path / "calls" / split).glob("*/*.wav"))
        audio = [{"bytes": path.read_bytes(), "path": None} for path in paths]
        columns = {"audio": audio, "label": [path.parent.name for path in paths]}
        splits[split] = Dataset.from_dict(columns).cast_column("audio", Audio())
    backbone = str(full_frame_rate_backbone)
    assert train("--method", "memory", "--model_name_or_path", backbone, dataset=tmp_path / "calls") == 0
    run = RunArguments(DatasetDict(splits), model_name_or_path=backbone, method="memory")
    results = run_continual(run, ContinualArguments(str(tmp_path / "python"), precision="float32", use_cpu=True))
    assert results == {key: value for key, value in read_results(tmp_path / "python").items() if key in results}
    for name in ("out", "python"):
        (parts,) = json.loads((tmp_path / name / "run.json").read_text())["settings"]["dataset_parts"]
        assert [parts[split]["clips"] for split in ("train", "dev", "eval")] == [16, 4, 6]
        assert read_results(tmp_path / name)["pooled_eer"] == 0


def test_eval_audio_that_equals_training_audio_is_rejected(train, tiny_dataset, tmp_path, capsys):
    dataset = shutil.copytree(tiny_dataset, tmp_path / "dataset")
    shutil.copy(dataset / "t1/train-1.wav", dataset / "t2/eval-3.wav")
    assert train(dataset=dataset) == 1 and not (tmp_path / "out").exists()
    assert f"eval-3.wav in t2/eval equals {dataset}/t1/train-1.wav" in capsys.readouterr().err


def test_all_invalid_audio_is_listed_before_training(train, tiny_dataset, tmp_path, capsys):
    dataset = shutil.copytree(tiny_dataset, tmp_path / "dataset")
    (dataset / "t1/train-0.wav").write_text("not audio")
    (dataset / "t2/eval-3.wav").write_bytes(b"")
    assert train(dataset=dataset) == 1
    error = capsys.readouterr().err
    assert "t1/train-0.wav" in error and "t2/eval-3.wav" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["results.json", "run.json"])
def test_unrelated_files_are_not_overwritten(train, tmp_path, capsys, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    assert train() == 1
    assert "Choose another --output_dir" in capsys.readouterr().err
    assert (tmp_path / "out" / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "nope"], "nope"),
        (["--num_layers", 9], "3 layers"),
        (["--num_train_epochs", 0], "--num_train_epochs is 0.0"),
        (["--metric_for_best_model", "accuracy", "--disable_tqdm"], "choose eer or loss"),
        (["--torch_compile"], "requires a GPU"),
        (["--fp16"], "Use --precision"),
        (["--model_name_or_path", "no/such-model"], "no/such-model"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--learning_rate", 1e30], "diverged"),
    ],
)
def test_errors_print_message_and_exit_with_1(train, capsys, options, message):
    assert train(*options) == 1
    assert message in capsys.readouterr().err
