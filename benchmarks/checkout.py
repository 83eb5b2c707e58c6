"""Comparisons with another checkout of this project, each side in a subprocess with its own `src` directory."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from flops import Comparison, count_flops
from harness import measure_seconds

from rf_prompt_peft import RFPromptConfig, demo
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.tables.columns import SPLITS

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
_RUN_COMMAND = "import sys; from rf_prompt_cli import main; sys.exit(main())"


def run_python(checkout: Path, *arguments: object) -> str:
    """Run Python with the packages of `checkout`, and return its standard output."""
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    return subprocess.check_output([sys.executable, *map(str, arguments)], env=environment, text=True)


def compare_memories(
    baseline: Path, backbone: str, audio_directory: Path, directory: Path, precisions: list[str]
) -> Iterator[Comparison]:
    """Compare the baseline's default memory with the same adapter in this checkout, and with this one's default."""
    program = Path(__file__).with_name("score_memory.py"), audio_directory, backbone
    adapters = {"The same memory": directory / "baseline-memory", "The default memory": directory / "memory"}
    ((baseline_seconds,),) = json.loads(run_python(baseline, *program, adapters["The same memory"]))
    timings = json.loads(run_python(THIS_CHECKOUT, *program, *adapters.values(), "--precisions", *precisions))
    for (title, adapter), adapter_timings in zip(adapters.items(), timings, strict=True):
        config = RFPromptConfig.from_pretrained(adapter)
        flops, note = count_flops(backbone, config).scoring, f"{config.num_layers} layers"
        for precision, seconds in zip(precisions, adapter_timings, strict=True):
            yield Comparison(f"{title}, scoring", precision, baseline_seconds, seconds, flops, note)


def compare_demos(baseline: Path, backbone: str, task_count: int, directory: Path) -> Comparison:
    """Compare the demos on the corpus's first `task_count` tasks, with empty caches and including start-up."""
    (dataset := directory / "demo-corpus").mkdir()
    task_names = [task.name for task in load_tasks(str(demo.CORPUS_DIRECTORY))[:task_count]]
    for name in (*task_names, "audio"):
        shutil.copytree(demo.CORPUS_DIRECTORY / name, dataset / name)
    timings, results = [], []
    for checkout, output_directory in ((baseline, directory / "baseline-demo"), (THIS_CHECKOUT, directory / "demo")):
        # Each checkout's own settings apply, on the shortened corpus.
        program = f"from rf_prompt_peft import demo; demo.SETTINGS['dataset'] = {str(dataset)!r}; {_RUN_COMMAND}"
        options = "--model_name_or_path", backbone, "--output_dir", output_directory
        options += "--cache_dir", output_directory / "cache"
        timings.append(measure_seconds(partial(run_python, checkout, "-c", program, "demo", *options)))
        results.append(json.loads((output_directory / "results.json").read_bytes()))

    flops = count_flops(backbone, RFPromptConfig(num_layers=demo.SETTINGS["num_layers"]))
    tasks = load_tasks(str(dataset))
    train_count, dev_count, eval_count = (sum(len(getattr(task, split)) for task in tasks) for split in SPLITS)
    epoch_flops = train_count * (flops.forward + flops.backward) + dev_count * flops.forward
    total_flops = (train_count + dev_count + eval_count) * flops.frozen + task_count * eval_count * flops.forward
    total_flops += demo.SETTINGS["num_train_epochs"] * epoch_flops
    note = "pooled EER " + " and ".join(f"{result['pooled_eer']:.1f}%" for result in results)
    precision = results[-1]["settings"]["precision"]
    return Comparison(f"The demo, {task_count} of 4 tasks", precision, *timings, total_flops, note)
