"""Measure `rf-prompt learn`: its time and memory, and long recordings against clips."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from harness import describe_machine
from verdicts import concatenate_clips

from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES
from rf_prompt_peft.labels import CLASS_NAMES

Samples = dict[str, list[np.ndarray]]


def run_learn(directory: Path, recordings: Samples, options: list[str]) -> dict:
    """Write each class's recordings, and return the command's results with its seconds, peak GB and state's MB."""
    command = [
        Path(sys.executable).with_name("rf-prompt"),
        "learn",
        "--name",
        "new",
        "--output_dir",
        directory / "out",
    ]
    for class_name, class_recordings in recordings.items():
        (directory / class_name).mkdir(parents=True)
        command += [f"--{class_name}", directory / class_name]
        for index, samples in enumerate(class_recordings):
            soundfile.write(directory / class_name / f"{index}.flac", samples, SAMPLE_RATE)
    start = time.perf_counter()
    # A small intermediate process, because Linux counts a parent's peak memory towards its child's.
    launcher = "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:], stdout=2).pid, 0); "
    launcher += "print(u.ru_maxrss); sys.exit(bool(s))"
    peak = subprocess.check_output([sys.executable, "-c", launcher, *command, "--disable_tqdm", *options])
    measurements = {
        "seconds": round(time.perf_counter() - start),
        "peak GB": round(int(peak) * 1024 / 1e9, 2),
        "state MB": round((directory / "out/method.safetensors").stat().st_size / 1e6, 1),
    }
    return json.loads((directory / "out/results.json").read_bytes()) | {"measurements": measurements}


def select_paths(pool: pd.DataFrame, split: str) -> dict[str, pd.Series]:
    rows = pool[pool["split"] == split].sample(frac=1, random_state=0)
    return {name: rows["audio_path"][rows["label"] == label] for label, name in enumerate(CLASS_NAMES)}


def measure_time(pool: pd.DataFrame, scratch: Path, options: list[str]) -> None:
    clips = {name: [soundfile.read(p)[0] for p in paths[:100]] for name, paths in select_paths(pool, "train").items()}
    print(f"100 + 100 clips on {describe_machine()}:", run_learn(scratch, clips, options)["measurements"])


def measure_growth(pool: pd.DataFrame, scratch: Path, options: list[str]) -> None:
    """Learn from two recordings per class, of 30 s each and of 15 minutes each."""
    rng = np.random.default_rng(0)
    for seconds in (30, 900):
        paths = select_paths(pool, "train")
        recordings = {name: [concatenate_clips(paths[name], seconds, rng) for _ in range(2)] for name in paths}
        print(f"{4 * seconds // 60} min:", run_learn(scratch / str(seconds), recordings, options)["measurements"])


def compare_long_recordings(pool: pd.DataFrame, scratch: Path, options: list[str]) -> None:
    """Learn from three one-minute recordings per class and from the same audio in clips, and check on eval clips."""
    rng, paths = np.random.default_rng(0), select_paths(pool, "train")
    long = {name: [concatenate_clips(paths[name][part::3], 60, rng) for part in range(3)] for name in paths}
    boundaries = range(WINDOW_SAMPLES, 60 * SAMPLE_RATE, WINDOW_SAMPLES)
    clips = {name: [clip for samples in long[name] for clip in np.split(samples, boundaries)] for name in long}
    (check := scratch / "check/task").mkdir(parents=True)
    pool[pool["split"] == "eval"].to_csv(check / "eval.csv", index=False)
    for title, recordings in (("long recordings", long), ("clips", clips)):
        row = run_learn(scratch / title, recordings, ["--check", str(check.parent), *options])["eers"][1]
        print(f"{title}: EER {row['after']:.1f} %, interval {np.round(row['after_interval'], 1)}", flush=True)


PARTS = {"time": measure_time, "growth": measure_growth, "long": compare_long_recordings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to learn.")
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("pool", type=Path, help="a CSV with utt_id, audio_path, label and split")
    args, options = parser.parse_known_args()
    pool = pd.read_csv(args.pool)
    pool["audio_path"] = [str(args.pool.resolve().parent / path) for path in pool["audio_path"]]
    with tempfile.TemporaryDirectory() as scratch:
        PARTS[args.part](pool, Path(scratch), options)


if __name__ == "__main__":
    main()
