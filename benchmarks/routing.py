"""Print each expert's mean routing weight in a run's final detector, for each task's fake dev clips."""

import argparse
from pathlib import Path

from rf_prompt_peft.audio import read_window
from rf_prompt_peft.backbone.front_end import model_inputs
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.labels import FAKE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("dataset")
    args = parser.parse_args()
    model = DetectorCheckpoint.resolve(args.run / "adapter").load_model()
    for task in load_tasks(args.dataset):
        windows = [read_window(clip.path) for clip in task.dev if clip.label == FAKE]
        weights = model.routing_weights(model_inputs(model.config, windows)).mean(dim=0)
        print(task.name, *(f"{weight:.2f}" for weight in weights.tolist()))


if __name__ == "__main__":
    main()
