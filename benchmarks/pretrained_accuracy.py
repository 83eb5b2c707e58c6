"""Measure the pretrained detector on a pool that it has not seen, and what learning one generator adds."""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pool_features import load_features
from torch import Tensor

from rf_prompt_peft.calibration import fit_gaussian_scale
from rf_prompt_peft.checkpoint.editing import SavedMemory
from rf_prompt_peft.labels import CLASS_NAMES, FAKE, REAL
from rf_prompt_peft.memory import TaskStatistics, solve_ridge
from rf_prompt_peft.metrics import eer_interval, equal_error_rate
from rf_prompt_peft.training.arguments import TeachArguments

# `learn` holds out a fifth of its clips.
TRAIN_COUNT, DEV_COUNT, MIN_TEST_COUNT, TRIAL_COUNT = 20, 5, 10, 3


def predict_scores(tasks: list[TaskStatistics], features: Tensor) -> np.ndarray:
    solution = solve_ridge(tasks)
    return fit_gaussian_scale(solution.dev_moments) * solution.predict(features).numpy()


def describe_errors(rows: pd.DataFrame) -> dict[str, object]:
    labels, row = rows["label"].to_numpy(), {}
    for condition in ("clean", "degraded"):
        scores = rows[condition].to_numpy()
        low, high = 100 * np.array(eer_interval(scores, labels))
        row[f"{condition} EER"] = f"{100 * equal_error_rate(scores, labels):.1f} ({low:.1f} to {high:.1f})"
        row[f"{condition} misses"] = 100 * np.mean(scores[labels == FAKE] > 0)
    row["missed at over 99%"] = 100 * np.mean(rows["clean"][labels == FAKE] > np.log(99))
    return row | {"fakes": int(np.sum(labels == FAKE))}


def fit_one_class(features: Tensor, indices: np.ndarray, label: int) -> TaskStatistics:
    """Return the statistics that `learn` computes from these clips of one class."""
    task = TaskStatistics(["new"], dev_recording_counts=Counter({label: DEV_COUNT}))
    train, dev = indices[:TRAIN_COUNT], indices[TRAIN_COUNT:]
    for examples, weight, is_dev in (
        (features[0, train], 1.0, False),
        (features[1, train], TeachArguments.augmentation_weight, False),
        (features[0, dev], 1.0, True),
    ):
        task.partial_fit(
            examples, torch.full((len(examples),), label), torch.full((len(examples),), weight), (), is_dev
        )
    return task


def measure_learning(
    tasks: list[TaskStatistics], rows: pd.DataFrame, features: Tensor, labels: tuple[int, ...] = (REAL, FAKE)
) -> pd.DataFrame:
    """Learn some clips of each large generator or real corpus, and score its other clips and the other class."""
    rng, is_real, trials = np.random.default_rng(0), (rows["label"] == REAL).to_numpy(), []
    before, learned_count = predict_scores(tasks, features[0]), TRAIN_COUNT + DEV_COUNT
    for (label, name), group in rows.groupby(["label", rows["generator"].mask(is_real, rows["dataset"])]):
        for _ in range(TRIAL_COUNT if label in labels and len(group) >= learned_count + MIN_TEST_COUNT else 0):
            learned, test = np.split(rng.permutation(group.index), [learned_count])
            after = predict_scores([*tasks, fit_one_class(features, learned, label)], features[0])
            trial = {"task": f"{CLASS_NAMES[label]}: {name}", "test clips": len(test)}
            for stage, scores in (("before", before), ("after", after)):
                is_wrong = (scores > 0) != is_real
                trial[f"wrong {stage}"] = 100 * is_wrong[test].mean()
                trial[f"other class {stage}"] = 100 * is_wrong[is_real != (label == REAL)].mean()
            trials.append(trial)
    return pd.DataFrame(trials).groupby("task").mean() if trials else pd.DataFrame()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path, help="a CSV with audio_path, label, dataset, generator and mechanism")
    parser.add_argument("cache_directory", type=Path, help="keeps the features between invocations")
    args = parser.parse_args()

    rows = pd.read_csv(args.pool)
    if not (features_path := args.cache_directory / "features.pt").exists():
        paths = [str(args.pool.parent / path) for path in rows["audio_path"]]
        torch.save(load_features(paths, args.cache_directory), features_path)
    features, tasks = torch.load(features_path, weights_only=True), SavedMemory.read(None).state.tasks
    rows["clean"], rows["degraded"] = predict_scores(tasks, features.flatten(0, 1)).reshape(2, -1)

    real, fakes = rows[rows["label"] == REAL], rows[rows["label"] == FAKE]
    errors = {name: describe_errors(pd.concat([real, group])) for name, group in fakes.groupby("mechanism")}
    corpora = pd.concat([real.assign(dataset="all"), real]).groupby("dataset")[["clean", "degraded"]]
    for table in (
        pd.DataFrame({"all": describe_errors(rows)} | errors).T,
        corpora.agg(lambda scores: 100 * np.mean(scores <= 0))
        .assign(clips=corpora.size())
        .rename_axis("false alarms"),
        measure_learning(tasks, rows, features),
    ):
        print(table.to_markdown(floatfmt=".1f"), end="\n\n")


if __name__ == "__main__":
    main()
