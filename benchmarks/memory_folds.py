"""Cross-validate the memory's settings on a pool's train and dev rows. The eval rows are never read."""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from peft import get_peft_model
from tabulate import tabulate
from torch import Tensor

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.adapter.heads.memory import MAX_FEATURE_COUNT
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.audio import WINDOW_SAMPLES, read_audio, standardize_window
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.backbone.front_end import model_inputs
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.calibration import fit_gaussian_scale
from rf_prompt_peft.features.keys import compute_window_digest
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.memory import TaskStatistics, solve_ridge
from rf_prompt_peft.metrics import cllr, equal_error_rate
from rf_prompt_peft.training.arguments import DEFAULT_BACKBONE, TeachArguments

FOLD_COUNT, NUM_LAYERS, HIDDEN_SIZE, INTERMEDIATE_SIZE = 5, 6, 1024, 4096
DEFAULT_LAYERS = (3, 5)
CLEAN, DEGRADED = 0, 1


@torch.no_grad()
def extract_features(paths: list[Path]) -> np.ndarray:
    """Return all statistics of each clip's first window and of one degraded copy, (copy, clip, layer, feature)."""
    backbone, augmentation = load_backbone(DEFAULT_BACKBONE, NUM_LAYERS), Augmentation(1, seed=2026)
    shape = {"num_layers": NUM_LAYERS, "memory_first_layer": 1, "memory_width": HIDDEN_SIZE + INTERMEDIATE_SIZE}
    speed_up(model := get_peft_model(backbone, RFPromptConfig(memory=True, head="none", prompts="none", **shape)))
    features = np.empty((2, len(paths), *model.layer.memory.weight.shape), np.float32)
    for index, path in enumerate(paths):
        clean = standardize_window(samples := read_audio(path, WINDOW_SAMPLES))
        degraded = standardize_window(augmentation.degrade_samples(samples, compute_window_digest(clean), 1))
        features[:, index] = encode_frozen(backbone, model_inputs(backbone.config, [clean, degraded]))[0]["statistics"]
    return features


def assign_folds(groups: pd.Series) -> np.ndarray:
    """Assign the groups, largest first, each to the smallest fold."""
    folds, sizes = {}, np.zeros(FOLD_COUNT)
    for group, size in groups.value_counts().items():
        folds[group] = sizes.argmin()
        sizes[folds[group]] += size
    return groups.map(folds).to_numpy()


@dataclass
class Pool:
    rows: pd.DataFrame
    features: Tensor

    def __post_init__(self) -> None:
        rows = self.rows
        self.labels, self.is_dev = rows["label"].to_numpy(), (rows["split"] == "dev").to_numpy()
        generators = rows["generator"].where(rows["label"] == FAKE, rows["group"])
        groups = {"speakers": rows["group"], "generators": generators, "corpora": rows["dataset"]}
        self.folds = {name: assign_folds(values) for name, values in groups.items()}

    def select_features(self, layers: tuple[int, int] = DEFAULT_LAYERS) -> Tensor:
        """Return the columns that a memory with these first and last layers reads."""
        count = MAX_FEATURE_COUNT - HIDDEN_SIZE
        columns = np.r_[:HIDDEN_SIZE, HIDDEN_SIZE + np.arange(count) * INTERMEDIATE_SIZE // count]
        return self.features[:, :, layers[0] - 1 : layers[1]][..., columns]

    def fit_task(self, features: Tensor, train: np.ndarray, dev: np.ndarray, copy_weight: float) -> TaskStatistics:
        task = TaskStatistics(["task"], dev_recording_counts=Counter(self.labels[dev].tolist()))
        for copy, indices, weight, is_dev in (
            (CLEAN, train, 1, False),
            (DEGRADED, train, copy_weight, False),
            (CLEAN, dev, 1, True),
        ):
            if weight:
                labels, weights = torch.from_numpy(self.labels[indices]), torch.full((len(indices),), float(weight))
                task.partial_fit(features[copy, indices], labels, weights, is_dev=is_dev)
        task.compress()
        return task

    def cross_validate(self, features: Tensor, held_out: str, copy_weight: float = 0) -> list[float]:
        """Return the EERs on the clean and on the degraded clips."""
        scores, folds = np.empty((2, len(self.labels))), self.folds[held_out]
        for fold in range(FOLD_COUNT):
            train, dev = (np.flatnonzero((folds != fold) & (self.is_dev == is_dev)) for is_dev in (False, True))
            scores[:, folds == fold] = predict_scores(
                [self.fit_task(features, train, dev, copy_weight)], features[:, folds == fold]
            )
        return [100 * equal_error_rate(copy_scores, self.labels) for copy_scores in scores]


def predict_scores(tasks: list[TaskStatistics], features: Tensor) -> np.ndarray:
    """Return the calibrated scores, (copy, clip)."""
    solution = solve_ridge(tasks)
    scale = fit_gaussian_scale(solution.dev_moments)
    return np.stack([scale * solution.predict(copy).numpy() for copy in features])


def compare_layers(pool: Pool) -> Iterator[dict]:
    for layers in ((1, 5), (3, 4), (3, 5), (3, 6)):
        features = pool.select_features(layers)
        eers = {name: pool.cross_validate(features, name)[CLEAN] for name in pool.folds}
        yield {"layers": "{} to {}".format(*layers), **eers}


def compare_copy_weights(pool: Pool) -> Iterator[dict]:
    features = pool.select_features()
    for weight in sorted({0, TeachArguments.augmentation_weight, 1}):
        row = {"copy weight": str(weight)}
        for name in pool.folds:
            row[name], row[f"{name}, degraded"] = pool.cross_validate(features, name, weight)
        yield row


def measure_confidence(pool: Pool) -> Iterator[dict]:
    """Learn from n + n clips as `learn` does, and score held-out speakers. A narrow sample has few corpora."""
    features, folds, rng = pool.select_features(), pool.folds["speakers"], np.random.default_rng(0)
    for size, is_narrow in ((size, narrow) for size in (10, 25, 50, 100, 300) for narrow in (False, True)):
        trials = []
        for fold in [*range(FOLD_COUNT)] * (2 if size <= 25 else 1):
            train, dev = [], []
            for label in (REAL, FAKE):
                rows = pool.rows[(folds != fold) & (pool.labels == label)].sample(frac=1, random_state=rng)
                if is_narrow:
                    rows = rows.iloc[np.argsort(pd.factorize(rows["dataset"])[0], kind="stable")]
                chosen = rng.permutation(rows.index[:size]).tolist()
                dev += chosen[: size // 5]
                train += chosen[size // 5 :]
            task = pool.fit_task(features, np.array(train), np.array(dev), TeachArguments.augmentation_weight)
            trials.append((predict_scores([task], features[:, folds == fold]), pool.labels[folds == fold]))
        scores, labels = (np.concatenate(parts, axis=-1) for parts in zip(*trials, strict=True))
        margins = scores * np.where(labels == REAL, 1, -1)
        yield {
            "clips per class": size,
            "sample": "narrow" if is_narrow else "random",
            "wrong": 100 * np.mean(margins[CLEAN] < 0),
            "wrong at over 99%": 100 * np.mean(margins[CLEAN] < -np.log(99)),
            "the same, degraded": 100 * np.mean(margins[DEGRADED] < -np.log(99)),
            "right at over 99%": 100 * np.mean(margins[CLEAN] > np.log(99)),
            "Cllr": cllr(scores[CLEAN], labels),
        }


def measure_one_class(pool: Pool) -> Iterator[dict]:
    """Omit one mechanism's fakes or one corpus's real clips, then learn 30 of them as a task with one class."""
    features, rng, weight = pool.select_features(), np.random.default_rng(0), TeachArguments.augmentation_weight
    is_real = pool.labels == REAL
    corpora = pool.rows["dataset"][is_real].value_counts().index[:4]
    cases = {
        f"fake: {name}": ~is_real & (pool.rows["mechanism"] == name)
        for name in sorted(pool.rows["mechanism"][~is_real].unique())
    }
    cases |= {f"real: {name}": is_real & (pool.rows["dataset"] == name) for name in corpora}
    # Dev clips of the other class show the side effect.
    for title, is_new in cases.items():
        new, is_old = rng.permutation(np.flatnonzero(is_new)), ~is_new.to_numpy()
        other = np.flatnonzero((pool.labels != pool.labels[new[0]]) & pool.is_dev)
        base = pool.fit_task(
            features, np.flatnonzero(is_old & ~pool.is_dev), np.flatnonzero(is_old & pool.is_dev), weight
        )
        row = {"task": title, "test clips": len(new) - 30}
        for stage, tasks in (
            ("before", [base]),
            ("after", [base, pool.fit_task(features, new[:24], new[24:30], weight)]),
        ):
            is_wrong = (predict_scores(tasks, features[:1])[CLEAN] > 0) != is_real
            row |= {
                f"wrong {stage}": 100 * is_wrong[new[30:]].mean(),
                f"other class {stage}": 100 * is_wrong[other].mean(),
            }
        yield row


PARTS = {
    "one_class": measure_one_class,
    "layers": compare_layers,
    "augmentation": compare_copy_weights,
    "confidence": measure_confidence,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path, help="a CSV with audio_path, label, split, dataset, generator and group")
    parser.add_argument("features", type=Path, help="a .npy file that caches the features between invocations")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()

    rows = pd.read_csv(args.pool).query("split != 'eval'").reset_index(drop=True)
    if not args.features.exists():
        np.save(args.features, extract_features([args.pool.parent / path for path in rows["audio_path"]]))
    pool = Pool(rows, torch.from_numpy(np.load(args.features)))
    for name in args.only:
        print(tabulate(PARTS[name](pool), "keys", "pipe", floatfmt=".2f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
