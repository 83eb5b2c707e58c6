"""Time each command from the shell, start-up included, on a small and a large input. Run it on an idle machine."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from harness import BACKBONES, describe_machine, measure_seconds, write_task

from rf_prompt_peft.audio import SAMPLE_RATE, read_audio
from rf_prompt_peft.demo import CORPUS_DIRECTORY

sys.path.append(str(Path(__file__).parents[1] / "tests"))

INPUT_SIZES = 10, 100
MODEL = f"--model_name_or_path {BACKBONES['base']} --num_layers 4"


def build_command_lines(size: int) -> dict[str, str]:
    """Return the command lines by title. Each may depend on the output of earlier ones."""
    options = f"--dataset data {MODEL} --num_train_epochs 1 --per_device_train_batch_size 8 --cache_dir cache"
    return {
        f"train, an epoch of {size} + {size} clips": f"train {options} --output_dir study/rf_prompt/seed-2026",
        "study, with that run finished": f"study table_1 --rows rf_prompt {options} --output_dir study",
        "evaluate, that run": "evaluate study/rf_prompt/seed-2026",
        "report, that run": "report study/rf_prompt/seed-2026 --output report.html",
        "cache, after that run": "cache --cache_dir cache",
        f"learn, a memory of {2 * size} clips": f"learn --real real --fake fake --name new {MODEL} --output_dir new",
        f"score, {size} clips": "score new real --first_window",
        f"score, a recording of {size / 10:g} min": "score new long.flac",
        "push, that memory and its statistics, on loopback": "push new --hub_model_id me/new",
    }


def write_inputs(directory: Path, size: int) -> None:
    write_task(directory / "data", size)
    files = sorted(CORPUS_DIRECTORY.glob("audio/*"))[: 2 * size]
    for class_name, class_files in (("real", files[::2]), ("fake", files[1::2])):
        (directory / class_name).mkdir()
        for file in class_files:
            (directory / class_name / file.name).symlink_to(file)
    speech = np.concatenate([read_audio(file) for file in files])
    soundfile.write(directory / "long.flac", np.resize(speech, 6 * size * SAMPLE_RATE), SAMPLE_RATE)


def time_command(title: str, line: str, directory: Path, environment: dict[str, str] | None = None) -> None:
    command = [Path(sys.executable).with_name("rf-prompt"), *line.split()]
    seconds = measure_seconds(
        lambda: subprocess.run(command, cwd=directory, env=environment, stdout=sys.stderr, check=True)
    )
    print(f"| {title} | {seconds:.1f} s |", flush=True)


def main() -> None:
    import loopback_hub

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--golden", type=Path, help="a directory with best_dev_B2.pt and its backbone/, to time `import`"
    )
    args = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as scratch:
        time_command("--help", "--help", Path(scratch))
        if golden := args.golden and args.golden.resolve():
            line = f"import {golden}/best_dev_B2.pt --model_name_or_path {golden}/backbone --output_dir imported"
            time_command("import", line, Path(scratch))
        for size in INPUT_SIZES:
            write_inputs(directory := Path(scratch, str(size)), size)
            for title, line in build_command_lines(size).items():
                with loopback_hub.serve() as hub:
                    is_push = line.startswith("push")
                    time_command(title, line, directory, hub.get_environment(directory) if is_push else None)


if __name__ == "__main__":
    main()
