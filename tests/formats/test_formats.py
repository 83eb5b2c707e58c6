"""Backward compatibility with each release's stored formats. `make.py` describes and records the fixtures."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import tiny
import torch
from datasets import load_dataset
from formats import make
from run_files import read_task_statistics
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft.adapter.config import FORMAT_VERSION
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.memory.ridge import solve_normal_equations
from rf_prompt_peft.memory.task_statistics import compute_mean, list_blocks
from rf_prompt_peft.metrics import evaluate_scores

# In these versions, a memory stored sums over all tasks, and `learn` used each recording's first window.
EARLY_VERSIONS = ["v1", "v2"]
VERSIONS = sorted(directory.name for directory in make.HERE.glob("v*"))
PENALTY = 0.3


@pytest.fixture(params=VERSIONS)
def expected(request, tmp_path, monkeypatch):
    """The expected values of one version, with a copy of its fixtures as the working directory."""
    make.copy_directory(make.HERE / request.param, tmp_path, make.ROOT, tmp_path.as_posix())
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RFPROMPT_DATA_ROOT", raising=False)
    if request.param in EARLY_VERSIONS:
        tiny.write_recordings("speech")
    return read_json("expected.json")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def approximate_scores(scores):
    return pytest.approx(scores, abs=0.01)  # The calibration magnifies rounding up to 500 times.


def solve_saved_statistics(detector):
    """Return each layer's ridge weights with a fixed penalty, which do not depend on how layers are ensembled."""
    blocks = list_blocks(read_task_statistics(detector), "train")
    target = sum((1 - 2 * b.label) * b.count * (b.moments.mean - compute_mean(blocks)) for b in blocks)
    return solve_normal_equations(blocks, target[None], PENALTY)[0]


def assert_same_weights(actual, expected):
    # The statistics' directions are rounded to float16.
    assert ((actual - expected).norm(dim=-1) < 3e-3 * expected.norm(dim=-1)).all()


@pytest.mark.filterwarnings("error::UserWarning")  # peft only warns about the settings and weights that it drops
def test_every_detector_reproduces_its_scores(expected):
    assert len(expected["scores"]) >= 6
    for detector, scores in expected["scores"].items():
        assert make.compute_scores(detector) == approximate_scores(scores), detector


@pytest.mark.parametrize("detector", ["learned", "unfinished/task-1/adapter"])
def test_history_is_read_completely(expected, detector):
    stored, history = read_json(f"{detector}/history.json"), DetectorCheckpoint(Path(detector)).read_history()
    assert history.method == stored["method"]
    for stored_task, task in zip(stored["tasks"], history.tasks, strict=True):
        assert stored_task.items() <= asdict(task).items()


def test_memory_learns_new_task_with_its_own_features(expected):
    assert main([*make.LEARN, "--output_dir", "again"]) == 0
    assert read_json("again/results.json")["tasks"] == [*expected["clips"], "new"]
    old, new = (DetectorCheckpoint(Path(name)).read_config() for name in ("run/adapter", "again"))
    for name in ("memory_first_layer", "num_layers", "memory_width", "memory_statistics"):
        assert getattr(old, name) == getattr(new, name)
    # The eval clips of the earlier tasks are sorted with the fakes first.
    scores = make.compute_scores("again")
    assert max(scores[:4]) < min(scores[4:])
    assert main(["unlearn", "again", "--name", "new", "--output_dir", "undone"]) == 0
    assert solve_saved_statistics("undone").equal(solve_saved_statistics("run/adapter"))


@pytest.mark.parametrize("expected", EARLY_VERSIONS, indirect=True)
def test_migrated_statistics_give_ridge_of_stored_sums(expected):
    sums = load_file("learned/method.safetensors")
    counts, size = sums["counts"], sums["totals"].shape[2]
    for layer, actual in enumerate(solve_saved_statistics("learned")):
        products = torch.zeros(size, size, dtype=torch.float64)
        products[tuple(torch.triu_indices(size, size))] = sums["products"][layer]
        real_total, fake_total = sums["totals"][:, layer]
        mean = (real_total + fake_total) / counts.sum()
        scatter = products + products.triu(1).T - counts.sum() * mean.outer(mean)
        target = real_total - fake_total - (counts[0] - counts[1]) * mean
        penalty = torch.diag(PENALTY * size * scatter.diagonal() / counts.sum())
        assert_same_weights(actual, torch.linalg.solve(scatter + penalty, target))


@pytest.mark.parametrize("expected", EARLY_VERSIONS, indirect=True)
def test_tasks_of_early_memory_form_one_block(expected, capsys):
    first, second = expected["clips"]
    assert main(["unlearn", "run/adapter", "--name", first, "--output_dir", "out"]) == 1
    assert "one block" in capsys.readouterr().err and not Path("out").exists()
    assert main([*make.LEARN, "--output_dir", "again"]) == 0
    assert main(["merge", "run/adapter", "again", "--output_dir", "merged"]) == 0
    assert [task.names for task in read_task_statistics("merged")] == [[first, second], ["new"]]
    assert make.compute_scores("merged") == make.compute_scores("again")


def test_finished_train_run_is_not_modified(expected):
    before = read_files("run")
    assert main([*make.MEMORY, "--output_dir", "run"]) == 0
    assert read_files("run") == before


def test_finished_learn_run_is_not_modified(expected, capsys):
    before, is_early = read_files("learned"), "audio" not in read_json("learned/results.json")
    assert main([*make.LEARN, "--output_dir", "learned"]) == int(is_early)
    assert ("finished detector of an earlier release" in capsys.readouterr().err) == is_early
    assert read_files("learned") == before


def test_finished_run_is_evaluated(expected):
    results, metrics = read_json("run/results.json"), evaluate_scores("run").metrics
    assert metrics["eer_matrix"] == results["eer_matrix"] and metrics["cllr"] == pytest.approx(results["eval"]["cllr"])


def test_run_resumes_between_tasks(expected):
    shutil.copytree("run/task-1", "interrupted/task-1")
    shutil.copy("run/run.json", "interrupted")
    before = read_files("interrupted/task-1")
    assert main([*make.MEMORY, "--output_dir", "interrupted"]) == 0
    assert read_files("interrupted/task-1") == before
    assert_same_weights(solve_saved_statistics("interrupted/adapter"), solve_saved_statistics("run/adapter"))


def test_run_resumes_within_task(expected):
    before = read_files("unfinished/task-1")
    with make.record_optimizer_steps() as steps:
        assert main([*make.PROMPTS, "--output_dir", "unfinished"]) == 0
    assert steps == [1] and read_files("unfinished/task-1") == before
    assert [epoch["epoch"] for epoch in read_json("unfinished/results.json")["training"][1]["epochs"]] == [1, 2]
    assert [task.parent for task in DetectorCheckpoint(Path("unfinished/adapter")).read_history().tasks] == [None, 1]


def test_prepared_dataset_loads(expected):
    assert make.load_clips() == expected["clips"]
    rows = load_dataset("dataset", "rami", split="test", cache_dir="cache")
    assert list(rows["utt_id"]) == [clip[0] for _, _, clips in expected["clips"].values() for clip in clips]


def test_current_adapter_format_has_fixture():
    assert FORMAT_VERSION in {
        read_json(path)["format_version"] for path in make.HERE.glob("v*/learned/adapter_config.json")
    }
