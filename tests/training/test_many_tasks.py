"""Fifty tasks, whose 245 frozen expert tokens far exceed the tiny backbone's hidden size of 32."""

import json

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft.methods import RFPrompt
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.training import run as run_module
from rf_prompt_peft.training.learner import Learner


@pytest.mark.slow
def test_orthogonality_loss_stays_finite_over_fifty_tasks(tiny_backbone, tmp_path, monkeypatch):
    losses, are_finite, original_before_task = [], [], RFPrompt.before_task

    def before_task(self, lesson):
        """Of every three residuals, one starts at zero and one with identical rows."""
        original_before_task(self, lesson)
        bank = lesson.model.bank
        if lesson.index and (kind := lesson.index % 3) < 2:
            bank.experts[-1].data.copy_(bank.bases[-1] + kind * 0.1 * torch.randn(32))

    def after_backward(self, model):
        losses.append(model.retention_losses()["orthogonality"].item())
        are_finite.append(all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad))

    monkeypatch.setattr(RFPrompt, "before_task", before_task)
    monkeypatch.setattr(RFPrompt, "after_backward", after_backward)
    # Scoring every task after every task, and rendering the report, would take most of the time.
    monkeypatch.setattr(Learner, "score_clips", lambda self, clips: np.arange(len(clips)))
    monkeypatch.setattr(run_module, "write_run_report", lambda *_: None)
    dataset, output_dir = tiny.write_dataset(tmp_path / "dataset", tasks=50, sizes=(2, 2, 2)), tmp_path / "output_dir"
    options = "--num_train_epochs", 1, "--num_layers", 1, "--disable_tqdm"
    assert main(tiny.build_train_command(dataset, tiny_backbone, output_dir, *options)) == 0

    assert are_finite == [True] * 50
    # Once earlier tokens span the hidden space, the loss is the residual's rank / (rows x hidden size).
    assert losses[12:] == pytest.approx([(0, 1, 5)[index % 3] / (5 * 32) for index in range(12, 50)], abs=1e-4)

    names, results = [f"t{number}" for number in range(1, 51)], json.loads((output_dir / "results.json").read_text())
    assert results["tasks"] == [task["task"] for task in results["training"]] == list(results["routing"]) == names
    assert pd.read_csv(output_dir / "scores.csv").task.unique().tolist() == names
    assert [len(row) for row in results["eer_matrix"]] == list(range(1, 51))
    final_weights = load_file(output_dir / "adapter/adapter_model.safetensors")
    for index, adapter in enumerate(RunDirectory(output_dir).list_adapters()):
        key = f"base_model.model.encoder.rf_prompt_bank.experts.{index}"
        assert load_file(adapter / "adapter_model.safetensors")[key].equal(final_weights[key])
