"""Compare bfloat16 with float32: the EER of one adapter, and the loss curve of one task."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from harness import run_in_new_process, run_training

from rf_prompt_peft import Detector
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.metrics import equal_error_rate

PRECISIONS = ("float32", "bfloat16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run, whose adapter and settings are used")
    parser.add_argument("dataset", type=Path, help="the directory of task directories that it was trained on")
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()

    tasks = load_tasks(str(args.dataset))
    clips = [clip for task in tasks for clip in task.eval]
    scores = []
    for precision in PRECISIONS:
        detector = Detector.from_pretrained(args.run / "adapter", precision=precision)
        scores.append([result.score for result in detector.score([clip.path for clip in clips], first_window=True)])
        eer = 100 * equal_error_rate(scores[-1], [clip.label for clip in clips])
        print(f"{precision}: pooled EER {eer:.2f} % on {len(clips)} clips", flush=True)
    print(f"Correlation of the scores: {np.corrcoef(scores)[0, 1]:.4f}")

    settings = json.loads((args.run / "results.json").read_bytes())["settings"]
    names = ("num_layers", "learning_rate", "per_device_train_batch_size")
    options = [f"--{name}={settings[name]}" for name in names if settings[name] is not None]
    with tempfile.TemporaryDirectory() as directory:
        first_task = Path(directory, "dataset")
        first_task.mkdir()
        (first_task / tasks[0].name).symlink_to((args.dataset / tasks[0].name).resolve())
        for precision in PRECISIONS:
            run_directory = Path(directory, precision)
            run_options = *options, "--precision", precision, "--num_train_epochs", args.epochs
            run_in_new_process(run_training, first_task, settings["model_name_or_path"], run_directory, *run_options)
            epochs = json.loads((run_directory / "results.json").read_bytes())["training"][0]["epochs"]
            print(f"{precision}: training loss", *(f"{epoch['loss']:.3f}" for epoch in epochs), flush=True)


if __name__ == "__main__":
    main()
