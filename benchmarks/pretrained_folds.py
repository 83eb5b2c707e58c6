"""Cross-validate the pretrained detector on the manifests of its build, holding out corpora and generators."""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pool_features import load_features
from pretrained_accuracy import measure_learning
from scipy import signal, stats
from torch import Tensor

from rf_prompt_peft.audio import SAMPLE_RATE, read_audio
from rf_prompt_peft.labels import CLASS_NAMES, FAKE, REAL
from rf_prompt_peft.memory import TaskStatistics, solve_ridge
from rf_prompt_peft.metrics import equal_error_rate

sys.path.append(str(Path(__file__).parents[1] / "datasets_scripts"))
from pretrained_method import MAX_FALSE_ALARM_RATE, POOL_GENERATOR, get_clip_weight

# A corpus is held out with its resyntheses, and with the generators that imitate its speakers.
FOLDS = (
    ("commonvoice", "kokoro"),
    ("sig2023", "aishell1", "aishell3"),
    ("harpervalley", "mimic3", "emodb"),
    ("speechocean762", "ljspeech", "librispeech", "picovoice"),
    ("libritts", "thorsten", "asterisk"),
)
RATES = (0.01, 0.0025, 0.001)
MIN_GROUP_SIZE = 15


def fit_statistics(rows: pd.DataFrame, features: Tensor) -> TaskStatistics:
    """Fit as the build does, but without truncation, which would take most of the time."""
    task = TaskStatistics(["pretrained"], max_train_rank=2 * len(rows))
    train, dev = rows[rows["split"] == "train"], rows[rows["split"] == "dev"]
    labels, weights = torch.tensor(train["label"].tolist()), torch.tensor([*map(get_clip_weight, train["generator"])])
    task.partial_fit(features[:, train.index.tolist()].flatten(0, 1), labels.repeat(2), weights.repeat(2))
    task.partial_fit(
        features[0, dev.index.tolist()], torch.tensor(dev["label"].tolist()), torch.ones(len(dev)), (), True
    )
    task.dev_recording_counts = Counter(dev["label"])
    return task


def cross_validate(rows: pd.DataFrame, features: Tensor) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the held-out scores, for each of `RATES` and for degraded audio, and the effect of learning 25 fakes."""
    parts, effects = [], []
    for corpora in FOLDS:
        is_held_out = rows["dataset"].isin(corpora)
        task, test = fit_statistics(rows[~is_held_out], features), rows[is_held_out].copy()
        for rate in RATES:
            solution = solve_ridge([replace(task, max_false_alarm_rate=rate)])
            test[rate] = solution.predict(features[0, test.index.tolist()]).numpy()
            if rate == MAX_FALSE_ALARM_RATE:
                test["degraded"] = solution.predict(features[1, test.index.tolist()]).numpy()
        parts.append(test)
        unseen = test[(test["label"] == REAL) | (test["generator"] == POOL_GENERATOR)]
        tasks, unseen_features = (
            [replace(task, max_false_alarm_rate=MAX_FALSE_ALARM_RATE)],
            features[:, unseen.index.tolist()],
        )
        effects.append(
            measure_learning(tasks, unseen.assign(generator=unseen["dataset"]).reset_index(), unseen_features, (FAKE,))
        )
    return pd.concat(parts), pd.concat(effects)


def print_error_rates(rows: pd.DataFrame, groups: pd.Series, title: str) -> None:
    """Print the percentage of wrong verdicts for each group and each score column."""
    is_wrong = 100 * (rows[[*RATES, "degraded"]] > 0).ne(rows["label"] == REAL, axis=0)
    is_wrong = pd.concat([is_wrong.assign(group="all"), is_wrong.assign(group=groups)])
    table = is_wrong.groupby("group").mean().assign(clips=is_wrong.groupby("group").size())
    print(table[table["clips"] >= MIN_GROUP_SIZE].rename_axis(title).to_markdown(floatfmt=".1f"), end="\n\n")


def measure_shortcuts(path: str) -> dict[str, float]:
    """Return the energy above 4 kHz, and that of the quietest tenth of the frames, in dB relative to the clip's."""
    frequencies, _, power = signal.spectrogram(read_audio(path), SAMPLE_RATE, "hann", 512)
    high, floor = power[frequencies > 4_200].sum(axis=0).mean(), np.quantile(power.sum(axis=0), 0.1)
    decibels = 10 * np.log10(np.array([high, floor]) / power.sum(axis=0).mean() + 1e-12)
    return dict(zip(("bandwidth", "noise floor"), decibels, strict=True))


def print_shortcuts(rows: pd.DataFrame) -> None:
    """Print the AUC of each property as a predictor of the verdict fake within one class. Chance is 0.5."""
    properties = pd.DataFrame(map(measure_shortcuts, rows["audio_path"]), rows.index)
    properties["English"] = rows["language"].str.startswith("en", na=False).astype(float)
    for label, class_name in enumerate(CLASS_NAMES):
        values, is_flagged = properties[rows["label"] == label], rows[MAX_FALSE_ALARM_RATE] <= 0
        flagged, passed = values[is_flagged[values.index]], values[~is_flagged[values.index]]
        aucs = stats.mannwhitneyu(flagged, passed).statistic / (len(flagged) * len(passed))
        print(f"AUC among {class_name} clips: {dict(zip(values, aucs.round(2).tolist(), strict=True))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="that of build_pretrained.py")
    work = parser.parse_args().work_directory

    paths = {split: work / "dataset" / "pretrained" / f"{split}.csv" for split in ("train", "dev")}
    rows = pd.concat(pd.read_csv(path).assign(split=split) for split, path in paths.items()).reset_index(drop=True)
    if not (features_path := work / "features.pt").exists():
        torch.save(load_features(rows["audio_path"].tolist(), work / "features"), features_path)
    rows, effects = cross_validate(rows, torch.load(features_path, weights_only=True))

    real, fake = rows[rows["label"] == REAL], rows[rows["label"] == FAKE]
    print_error_rates(real, real["dataset"], "false alarms")
    print_error_rates(real, real["language"].str.split("-").str[0], "false alarms")
    print_error_rates(fake, fake["generator"].mask(fake["generator"] == POOL_GENERATOR, fake["dataset"]), "misses")
    print(effects.to_markdown(floatfmt=".1f"), end="\n\n")
    print_shortcuts(rows)
    for title, group in (("all", fake), ("the pool's", fake[fake["generator"] == POOL_GENERATOR])):
        both = pd.concat([real, group])
        eers = [100 * equal_error_rate(both[column], both["label"]) for column in (MAX_FALSE_ALARM_RATE, "degraded")]
        print(f"EER on {title} fakes, clean and degraded: {np.round(eers, 1)}")


if __name__ == "__main__":
    main()
