import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.metrics import average_eer, average_forgetting, compute_eval_metrics, write_scores
from rf_prompt_peft.metrics.continual import get_lower_triangle


def write_run(
    directory,
    tasks=("first", "second", "third"),
    generators=("A01", "A02"),
    clips_per_task=40,
    d_prime=2.0,
    epochs=3,
    bank_shape=None,
    joint=False,
    corpus="corpus",
    **settings,
):
    """Write a finished run with unit-variance random scores. `bank_shape` is (num_layers, hidden_size)."""
    rng = np.random.default_rng(0)

    def create_clip(task, index):
        label = index % 2
        generator = generators[(task * clips_per_task + index) // 2 % len(generators)] if label and generators else ""
        name = f"clip-{task}-{index}"
        return Clip(utt_id=name, path=f"/private/audio/{name}.wav", label=label, dataset=corpus, generator=generator)

    dataset = [
        Task(name, [], [], [create_clip(task, index) for index in range(clips_per_task)])
        for task, name in enumerate(tasks)
    ]
    labels = np.array([clip.label for task in dataset for clip in task.eval])
    scores = d_prime * (0.5 - labels) + rng.normal(size=len(labels))
    metrics = compute_eval_metrics(dataset, scores)
    stage_names = ["all"] if joint else tasks
    final_eers = [metrics["by_task"][name]["eer"] for name in tasks]
    full_matrix = [[eer + offset for eer in final_eers] for offset in reversed(range(len(stage_names)))]
    matrix = full_matrix if joint else get_lower_triangle(full_matrix)
    curve = [{"epoch": n + 1.0, "loss": 1 / (n + 1), "dev_loss": 0.5, "dev_eer": 20.0 - n} for n in range(epochs)]
    results = {
        "format_version": 1,
        "tasks": list(tasks),
        "eer_matrix": matrix,
        "full_eer_matrix": full_matrix,
        "average_eer": average_eer(matrix),
        "pooled_eer": metrics["eer"],
        "average_forgetting": average_forgetting(matrix),
        "eval": metrics,
        "training": [{"task": name, "best_epoch": 2.0 if epochs else None, "epochs": curve} for name in stage_names],
        "settings": {"dataset": "/private/audio/rami", "method": "sequential", "dataset_digest": corpus, **settings},
    }
    last_task_directory = directory / f"task-{len(stage_names)}"
    (last_task_directory / "adapter").mkdir(parents=True)
    write_scores(last_task_directory / "scores.csv", dataset, scores)
    tensors = {"rf_prompt_head.weight": torch.zeros(2)}
    if bank_shape:
        torch.manual_seed(0)
        parents = [-1, *(index // 2 for index in range(len(stage_names) - 1))]
        bases, experts = torch.zeros(len(parents), bank_shape[0], 5, bank_shape[1]), []
        for base, parent in zip(bases, parents, strict=True):
            base += experts[parent] if experts else 0
            experts.append(base + torch.randn(base.shape) * (0.2 if experts else 1))
        tensors |= {f"rf_prompt_bank.experts.{index}": expert for index, expert in enumerate(experts)}
        tensors |= {"rf_prompt_bank.bases": bases, "rf_prompt_bank.parents": torch.tensor(parents)}
        weights = {name: rng.dirichlet(np.ones(len(stage_names)), 2).tolist() for name in tasks}
        results["routing"] = {name: {"real": real, "fake": fake} for name, (real, fake) in weights.items()}
    save_file(
        {f"encoder.{name}": value for name, value in tensors.items()},
        last_task_directory / "adapter/adapter_model.safetensors",
    )
    (directory / "run.json").write_text(json.dumps({"format_version": 1, "settings": results["settings"]}))
    (directory / "results.json").write_text(json.dumps(results))
    return results


@pytest.fixture
def create_run(tmp_path):
    """A factory that returns a run's directory and its results."""
    return lambda name="run", **options: (tmp_path / name, write_run(tmp_path / name, **options))
