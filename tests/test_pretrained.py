"""The detector that ships in the package. The slow tests download its backbone."""

import csv
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from rf_prompt_peft.checkpoint.detector_checkpoint import PRETRAINED_DIRECTORY
from rf_prompt_peft.checkpoint.editing import SavedMemory
from rf_prompt_peft.demo import CORPUS_DIRECTORY
from rf_prompt_peft.memory import solve_ridge

# Eval clips of the demo corpus, which it was not trained on.
EXPECTED_RESULTS = {
    "es_vm-review_real": ("real", 9.42, None),
    "es_vm-review_world": ("fake", -2.29, "world"),
    "en_vm-forward_real": ("real", 10.48, None),
    "en_vm-forward_piper_john": ("fake", -1.61, "piper"),
}


def run_command(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    return subprocess.check_output([sys.executable, "-m", "rf_prompt_cli", *map(str, arguments)], env=environment)


def test_files_fit_size_limit_and_pin_backbone():
    config = SavedMemory.read("pretrained").config
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) <= 20_000_000
    assert config.base_model_name_or_path == "facebook/w2v-bert-2.0" and len(config.revision) == 40


def test_statistics_solve_to_shipped_weights():
    """Otherwise `learn pretrained` would change the scores of unrelated recordings."""
    memory = SavedMemory.read("pretrained")
    solution, weight = solve_ridge(memory.state.tasks), memory.weights[f"{memory.prefix}weight"]
    assert (solution.weight - weight).norm() < 0.01 * weight.norm()
    assert solution.bias == pytest.approx(float(memory.weights[f"{memory.prefix}bias"]), abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.05), ("auto", 0.5)])
def test_scores_are_stable(precision, tolerance):
    paths = [CORPUS_DIRECTORY / "audio" / f"{name}.ogg" for name in EXPECTED_RESULTS]
    results = json.loads(run_command("score", *paths, "--precision", precision, "--json"))
    for result, (verdict, score, generator) in zip(results, EXPECTED_RESULTS.values(), strict=True):
        assert (result["verdict"], result["closest_generator"]) == (verdict, generator)
        assert result["score"] == pytest.approx(score, abs=tolerance)


@pytest.mark.slow
def test_learning_from_fakes_alone_lowers_their_scores_and_is_reversible(tmp_path):
    with (CORPUS_DIRECTORY / "4_vits" / "eval.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    real, fake = (
        [CORPUS_DIRECTORY / "4_vits" / r["audio_path"] for r in rows if r["label"] == label] for label in "01"
    )
    (tmp_path / "new").mkdir()
    for path in fake[:12]:
        shutil.copy(path, tmp_path / "new")
    run_command(
        "learn", "pretrained", "--fake", tmp_path / "new", "--name", "new", "--output_dir", tmp_path / "updated"
    )
    before, after = (
        torch.tensor(
            [result["score"] for result in json.loads(run_command("score", name, *real[:4], *fake[12:], "--json"))]
        )
        for name in ("pretrained", tmp_path / "updated")
    )
    assert (after[:4] > 0).all() and after[4:].mean() < before[4:].mean()

    run_command("unlearn", tmp_path / "updated", "--name", "new", "--output_dir", tmp_path / "reverted")
    reverted, original = SavedMemory.read(tmp_path / "reverted"), SavedMemory.read("pretrained")
    torch.testing.assert_close(reverted.weights, original.weights, rtol=0.01, atol=0.005)
