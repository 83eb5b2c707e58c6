"""Record this release's stored formats as fixtures, on which every later release is tested.

When a format version is incremented, run `python tests/formats/make.py vN` and commit the directory.
Never edit an existing one.

backbone/, audio/   the inputs of the other fixtures
speech/             the recordings of `learn`, from version 3 on
dataset/            a prepared dataset
run/                a finished run of the memory
learned/            that memory after `learn`
unfinished/         a run of RF-Prompt, interrupted between the two epochs of its second task
expected.json       the scores of each detector among these, and the dataset's clips

Only the unfinished run has the AASIST head, which takes 1.3 MB per copy.
"""

import contextlib
import csv
import itertools
import json
import os
import shutil
import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import numpy as np
import soundfile
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.data import load_tasks

HERE = Path(__file__).parent
# A placeholder for the absolute path of the directory in which the fixtures were created.
ROOT = "<root>"

_OPTIONS = ["--precision", "float32", "--use_cpu", "--cache_max_gb", "0", "--disable_tqdm"]
_TRAIN = ["train", "--dataset", "dataset", "--model_name_or_path", "backbone", *_OPTIONS]
MEMORY = [*_TRAIN, "--method", "memory"]
# One step per epoch. Adam's state would triple the checkpoint.
PROMPTS = [*_TRAIN, "--num_train_epochs", "2", "--learning_rate", "1e-2", "--optim", "sgd"]
# Without degraded copies, whose samples depend on the codecs' versions.
_NEW_TASK = ["--real", "speech/real", "--fake", "speech/fake", "--name", "new", "--augmentation_copies", "0"]
LEARN = ["learn", "run/adapter", *_NEW_TASK, "--allow_contradiction", *_OPTIONS]


def copy_directory(source, target, old, new):
    """Copy a directory, and replace `old` with `new` in its text files."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    for path in target.rglob("*"):
        if path.suffix in (".json", ".csv", ".md"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def compute_scores(detector):
    results = Detector.from_pretrained(detector, precision="float32").score("audio/eval", first_window=True)
    return [result.score for result in results]


def load_clips():
    return {
        task.name: [[list(astuple(clip)) for clip in split] for split in (task.train, task.dev, task.eval)]
        for task in load_tasks("dataset")
    }


@contextlib.contextmanager
def record_optimizer_steps(interrupt_before=None):
    steps = []

    def record_step(*_):
        steps.append(len(steps) + 1)
        if steps[-1] == interrupt_before:
            raise KeyboardInterrupt

    with register_optimizer_step_pre_hook(record_step):
        yield steps


def _write_pool():
    rng, time = np.random.default_rng(0), np.arange(8_000) / 16_000
    rows = [("utt_id", "audio_path", "label", "dataset", "generator", "mechanism", "split")]
    for split, label, number in itertools.product(("train", "dev", "eval"), ("real", "fake"), range(6)):
        if number >= 4 and split != "train":
            continue
        path, task = Path(f"audio/{split}/{label}/{number}.flac"), 1 + number % 2
        tone = (label == "fake") * 2 * np.sin(2 * np.pi * 440 * task * time)
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.006 * (rng.normal(size=len(time)) + tone), 16_000, "PCM_S8")
        rows.append((f"{split}-{label}-{number}", path.as_posix(), label, "calls", f"g{task}", f"M{task}", split))
    with Path("pool.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _create_fixtures():
    import tiny

    tiny.create_backbone(hidden_size=16, intermediate_size=16, num_hidden_layers=2).save_pretrained("backbone")
    _write_pool()
    assert main(["prepare", "--pool", "pool.csv", "--output_dir", "dataset"]) == 0
    Path("pool.csv").unlink()
    assert main([*MEMORY, "--output_dir", "run"]) == 0
    Path("run/report.html").unlink()  # no command reads it
    tiny.write_recordings("speech")
    assert main([*LEARN, "--output_dir", "learned"]) == 0
    with record_optimizer_steps(interrupt_before=4):
        assert main([*PROMPTS, "--output_dir", "unfinished"]) == 130
    detectors = sorted(config.parent.as_posix() for config in Path().rglob("adapter_config.json"))
    expected = {"scores": {detector: compute_scores(detector) for detector in detectors}, "clips": load_clips()}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2 or (target := HERE / sys.argv[1]).exists():
        sys.exit("Name a version that has no directory yet, such as v3.")
    sys.path.insert(0, str(HERE.parent))
    os.environ.pop("RFPROMPT_DATA_ROOT", None)
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        _create_fixtures()
        copy_directory(Path.cwd(), target, Path.cwd().as_posix(), ROOT)
