"""Measure a detector's verdicts on a pool's eval clips, through `Detector.score`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from rf_prompt_peft import Detector
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.audio import SAMPLE_RATE, read_audio, standardize_window
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.detection import Result
from rf_prompt_peft.features.keys import compute_window_digest
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.metrics import cllr, eer_interval, equal_error_rate
from rf_prompt_peft.utils.hardware import disable_heap_trimming

LONG_SECONDS, CORPUS_COUNT, SPLICES_PER_RECORDING = 120, 6, 4


class CachingScorer(CalibratedScorer):
    """A spliced recording shares the windows before the splice with its original, so each is scored once."""

    def __init__(self, detector: Detector) -> None:
        super().__init__(detector.model)
        self.outputs: dict[str, tuple] = {}

    def score_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = [compute_window_digest(window) for window in windows]
        if new := [index for index, key in enumerate(keys) if key not in self.outputs]:
            outputs = zip(*super().score_windows(windows[new]), strict=True)
            self.outputs.update(zip((keys[index] for index in new), outputs, strict=True))
        scores, generator_scores = zip(*(self.outputs[key] for key in keys), strict=True)
        return np.array(scores), np.array(generator_scores)


def format_errors(results: Sequence[Result], labels: pd.Series) -> str:
    is_scored = np.array([result.score is not None for result in results])
    scores, labels = np.array([r.score for r in results if r.score is not None]), labels.to_numpy()[is_scored]
    low, high = eer_interval(scores, labels)
    return (
        f"{len(scores)} of {len(results)} scored; EER {equal_error_rate(scores, labels):.1%} ({low:.1%} to "
        f"{high:.1%}); real called fake {np.mean(scores[labels == REAL] <= 0):.1%}; fake called real "
        f"{np.mean(scores[labels == FAKE] > 0):.1%}; Cllr {cllr(scores, labels):.2f}; wrong at over 99% "
        f"{np.mean(scores * (1 - 2 * labels) < -np.log(99)):.1%}"
    )


def measure_clean(detector: Detector, rows: pd.DataFrame) -> Iterator[str]:
    results = detector.score(rows["audio_path"])
    yield format_errors(results, rows["label"])
    fakes = rows.assign(named=[r.closest_generator for r in results], verdict=[r.verdict for r in results])
    fakes = fakes[fakes["label"] == FAKE]
    mechanisms = rows.attrs["mechanisms"]
    is_known = fakes["generator"].isin(detector.scorer.generator_names)
    for title, group in (("All fakes", fakes), ("Named fakes", fakes[fakes["named"].notna()])):
        generator, mechanism = (
            group["named"] == group["generator"],
            group["named"].map(mechanisms) == group["mechanism"],
        )
        yield f"{title} ({len(group)}): right generator {generator.mean():.1%}, right mechanism {mechanism.mean():.1%}"
    for title, mask in (("learned", is_known), ("unseen", ~is_known)):
        caught = fakes[mask & (fakes["verdict"] == "fake")]
        yield f"Caught fakes of {title} generators ({len(caught)}): no name for {caught['named'].isna().mean():.1%}"


def measure_degraded(detector: Detector, rows: pd.DataFrame) -> Iterator[str]:
    """Apply one of the default degradations to each clip, with another seed than training's."""

    def degrade_clip(path: str) -> np.ndarray:
        digest = compute_window_digest(standardize_window(samples := read_audio(path)))
        return Augmentation(1, seed=1).degrade_samples(samples, digest, 1)

    yield format_errors(
        detector.score(map(degrade_clip, rows["audio_path"]), sampling_rate=SAMPLE_RATE), rows["label"]
    )


def measure_noise(detector: Detector, rows: pd.DataFrame) -> Iterator[str]:
    """Insert 6 s of noise at -60 dBFS into 30 clips."""
    clips, rng = [read_audio(path) for path in rows["audio_path"].sample(30, random_state=0)], np.random.default_rng(0)
    originals = np.array([result.score for result in detector.score(clips, sampling_rate=SAMPLE_RATE)])
    for title, fraction in (("before", 0), ("between", 0.5), ("after", 1)):
        padded = [np.insert(c, int(fraction * len(c)), rng.normal(0, 1e-3, 6 * SAMPLE_RATE)) for c in clips]
        scores = np.array([result.score for result in detector.score(padded, sampling_rate=SAMPLE_RATE)])
        is_changed, changes = (scores > 0) != (originals > 0), np.abs(scores - originals)
        yield (
            f"Noise {title}: {is_changed.sum()} of {len(clips)} verdicts changed, at scores "
            f"{originals[is_changed].round(2).tolist()}; score change median {np.median(changes):.2f}, maximum "
            f"{changes.max():.2f}; median absolute score {np.median(np.abs(originals)):.2f}"
        )


def concatenate_clips(paths: pd.Series, seconds: int, rng: np.random.Generator) -> np.ndarray:
    """Concatenate clips in random order at one level, repeating them if they are too few."""
    parts = [read_audio(path) for path in rng.permutation(paths.tolist())[:seconds]]
    return np.resize(np.concatenate([0.03 * part / part.std() for part in parts]), seconds * SAMPLE_RATE)


def measure_splices(detector: Detector, rows: pd.DataFrame) -> Iterator[str]:
    """Build one long recording from each of the largest real corpora, and splice one generator's fakes into it."""
    rng, real_rows, fakes = np.random.default_rng(0), rows[rows["label"] == REAL], rows[rows["label"] == FAKE]
    outcomes = []
    for corpus in real_rows["dataset"].value_counts().index[:CORPUS_COUNT]:
        real = concatenate_clips(real_rows["audio_path"][real_rows["dataset"] == corpus], LONG_SECONDS, rng)
        (result,) = detector.score(real, sampling_rate=SAMPLE_RATE)
        outcomes.append((0, result.verdict == "fake", bool(result.suspect)))
        for seconds in (5, 10) * SPLICES_PER_RECORDING:
            paths = fakes["audio_path"][fakes["generator"] == rng.choice(fakes["generator"])]
            start, spliced = LONG_SECONDS - seconds - int(rng.integers(3, 9)), real.copy()
            spliced[start * SAMPLE_RATE : (start + seconds) * SAMPLE_RATE] = concatenate_clips(paths, seconds, rng)
            (result,) = detector.score(spliced, sampling_rate=SAMPLE_RATE)
            is_marked = any(part.start < start + seconds - 1 and part.end > start + 1 for part in result.suspect)
            outcomes.append((seconds, result.verdict == "fake", is_marked))
    table = pd.DataFrame(outcomes, columns=["fake seconds", "called fake", "marked as suspect"]).assign(recordings=1)
    yield table.groupby("fake seconds").sum().to_string()


PARTS = {"clean": measure_clean, "degraded": measure_degraded, "noise": measure_noise, "splices": measure_splices}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detector")
    parser.add_argument("pool", type=Path, help="a CSV with audio_path, label, split, dataset, generator, mechanism")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()

    disable_heap_trimming()
    pool = pd.read_csv(args.pool)
    rows = pool.assign(audio_path=[str(args.pool.parent / path) for path in pool["audio_path"]]).query(
        "split == 'eval'"
    )
    rows.attrs["mechanisms"] = dict(zip(pool["generator"], pool["mechanism"], strict=True))
    detector = Detector(CachingScorer(Detector.from_pretrained(args.detector)))
    for name in args.only:
        for line in PARTS[name](detector, rows):
            print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
