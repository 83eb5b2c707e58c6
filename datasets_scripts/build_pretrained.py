"""Build the pretrained detector from a directory with a pool.csv, the demo corpus and generated fakes.

Repeat the command to resume it. The detector's README.md lists what to install and describes the pool.
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd
from pretrained_fakes import generate_fakes, plan_fakes
from pretrained_method import POOL_GENERATOR

import rf_prompt_cli
from rf_prompt_peft.checkpoint import DetectorCheckpoint, History
from rf_prompt_peft.checkpoint.detector_checkpoint import (
    FILE_NAMES,
    HISTORY_NAME,
    PRETRAINED_DIRECTORY,
    PRETRAINED_NAME,
)
from rf_prompt_peft.labels import FAKE, REAL

DEMO_CORPUS = PRETRAINED_DIRECTORY.with_name("demo_corpus")
COLUMNS = ["utt_id", "audio_path", "label", "dataset", "generator", "language"]
# The speakers of these demo voices are in CMU ARCTIC, which is a test corpus.
EXCLUDED_GENERATORS = ("flite_slt", "flite_rms")
# These are never trained on, so that the threshold is set on unfamiliar audio.
DEV_CORPORA = ("fleurs", "zambezi", "larynx")
TRAIN_OPTIONS = [
    f"--method={Path(__file__).with_name('pretrained_method.py')}:PretrainedMemory",
    "--model_name_or_path=facebook/w2v-bert-2.0@da985ba0987f70aaeb84a80f2851cfac8c697a7b",
    *("--all_windows", "--precision=int8", "--augmentation_copies=1", "--augmentation_weight=1"),
]


def read_manifest(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path, keep_default_na=False)
    return rows.assign(audio_path=[str((path.parent / audio_path).resolve()) for audio_path in rows["audio_path"]])


def read_demo_split(split: str) -> pd.DataFrame:
    rows = pd.concat(map(read_manifest, sorted(DEMO_CORPUS.glob(f"*/{split}.csv"))))
    rows = rows[~rows["generator"].isin(EXCLUDED_GENERATORS)]
    return rows.assign(dataset="asterisk", language=rows["utt_id"].str[:2])


def write_task(clips: pd.DataFrame, task_directory: Path) -> None:
    """Write the manifests. The eval split, which `train` requires, only shows that the run worked."""
    is_dev = clips["dataset"].isin(DEV_CORPORA)
    splits = {"train": clips[~is_dev], "dev": clips[is_dev], "eval": read_demo_split("dev")}
    task_directory.mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        rows[COLUMNS].to_csv(task_directory / f"{split}.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool_directory", type=Path, help="holds pool.csv")
    parser.add_argument("work_directory", type=Path, help="receives the fakes, manifests, features and run")
    parser.add_argument("--output_dir", type=Path, default=PRETRAINED_DIRECTORY, help="default: the package's")
    parser.add_argument("--process_count", type=int, default=2, help="of the processes that generate fakes")
    args = parser.parse_args()
    work = args.work_directory.resolve()

    pool = read_manifest(args.pool_directory / "pool.csv")
    fakes = plan_fakes(pool[pool["label"] == REAL], work / "audio")
    generate_fakes(fakes, args.process_count)
    # Most of the pool's generators have too few clips to be named by the detector.
    pool.loc[pool["label"] == FAKE, "generator"] = POOL_GENERATOR
    clips = pd.concat([pool[pool["label"].isin((REAL, FAKE))], read_demo_split("train"), fakes])
    # The voices and variants of one system, such as espeak_m3 and world_conversion, share its name.
    clips["generator"] = clips["generator"].str.replace(r"^(espeak|festival|flite|piper|world)_.*", r"\1", regex=True)
    write_task(clips, work / "dataset" / PRETRAINED_NAME)

    paths = {"--dataset": work / "dataset", "--cache_dir": work / "features", "--output_dir": work / "run"}
    if rf_prompt_cli.main(["train", *TRAIN_OPTIONS, *(f"{flag}={path}" for flag, path in paths.items())]):
        raise SystemExit(1)
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name in FILE_NAMES:
        shutil.copy(work / "run" / "adapter" / name, args.output_dir)
    # The result is an ordinary memory, which learns without this directory's method.
    tasks = DetectorCheckpoint(args.output_dir).read_history().tasks
    (args.output_dir / HISTORY_NAME).write_text(History("memory", tasks).to_json(), encoding="utf-8")


if __name__ == "__main__":
    main()
