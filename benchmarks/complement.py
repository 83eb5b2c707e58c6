"""Compare variants of RAWM's and RWM's second matrix, Q, by the final model's EER on the dev clips of all tasks.

Both methods multiply the last layer's gradient by P + βQ, where P is OWM's projector. No eval clip is read.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from harness import describe_machine
from tabulate import tabulate
from torch import Tensor

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.methods import METHODS
from rf_prompt_peft.methods.baselines.last_layer import StepBatch, compute_complement
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.training import ContinualArguments
from rf_prompt_peft.training.learner import Learner, create_model
from rf_prompt_peft.utils.hardware import disable_heap_trimming


def compute_closed_form(projector: Tensor) -> Tensor:
    """Return the exact Q, ε(PPᵀ + εI)⁻¹ at unit norm, which has no negative eigenvalue."""
    gram = projector @ projector.T
    gram.diagonal().add_(1e-10)
    inverse = gram.inverse()
    return inverse / inverse.norm()


VARIANTS: dict[str, Callable[[Tensor], Tensor]] = {
    "closed_form": compute_closed_form,
    "float32": compute_complement,
    "negated": lambda projector: -compute_closed_form(projector),
    # The exact value for ε = 0. It is the only variant that leaves OWM's projection intact.
    "zero": torch.zeros_like,
}


def train_variant(method_name: str, variant: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    """Learn every task, and return the pooled dev EER and the percentage of steps in which Q had a negative sign."""
    is_negative = []

    class Variant(METHODS[method_name]):
        def compute_direction(self, projector: Tensor, batch: StepBatch) -> Tensor:
            complement = VARIANTS[variant](projector)
            is_negative.append((complement * compute_closed_form(projector)).sum() < 0)
            return projector + self.compute_beta(batch) * complement

    disable_heap_trimming()
    torch.set_num_threads(1)
    tasks, method = load_tasks(args.dataset), Variant()
    digests = compute_audio_digests((clip.path for task in tasks for clip in task.train + task.dev), progress=False)
    model = create_model(args.backbone, PromptSettings(num_layers=args.num_layers), method, seed)
    with tempfile.TemporaryDirectory() as directory:
        training_args = ContinualArguments(
            directory,
            num_train_epochs=args.num_train_epochs,
            per_device_train_batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            seed=seed,
            precision="float32",
            dataloader_num_workers=0,
            disable_tqdm=True,
        )
        learner = Learner(model, method, training_args, digests)
        for index, task in enumerate(tasks):
            learner.learn_task(task, index, Path(directory, str(index)))
    dev = [clip for task in tasks for clip in task.dev]
    learner.features.reserve_cache_entries(dev)
    return {
        "method": method_name,
        "variant": variant,
        "seed": seed,
        "dev_eer": 100 * equal_error_rate(learner.score_clips(dev), [clip.label for clip in dev]),
        "negative_steps": 100 * torch.stack(is_negative).float().mean().item(),
    }


def format_summary(runs: pd.DataFrame) -> str:
    """Return a table of means over seeds. Differences from the closed form are paired by method and seed."""
    baseline = runs.dev_eer.where(runs.variant == "closed_form").groupby([runs.method, runs.seed]).transform("max")
    groups = runs.assign(difference=runs.dev_eer - baseline).groupby(["method", "variant"], as_index=False)
    summary = groups.agg(
        seeds=("seed", "count"),
        dev_eer=("dev_eer", "mean"),
        std=("dev_eer", "std"),
        difference=("difference", "mean"),
        standard_error=("difference", "sem"),
        negative_steps=("negative_steps", "mean"),
    )
    return tabulate(summary, "keys", "github", floatfmt=".1f", showindex=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("backbone")
    parser.add_argument("output", type=Path, help="a JSON Lines file of the runs with these settings, to resume")
    parser.add_argument("--seeds", type=int, nargs="+", default=[2026, 2027, 2028])
    parser.add_argument("--methods", nargs="+", choices=["rawm", "rwm"], default=["rawm", "rwm"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--processes", type=int, default=1, help="concurrent runs, each with one thread")
    parser.add_argument("--num_layers", type=int, default=4)
    parser.add_argument("--num_train_epochs", type=int, default=10)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--learning_rate", type=float, default=1e-3)
    args = parser.parse_args()

    args.output.touch()
    lines = args.output.read_text().splitlines()
    finished = {(run["seed"], run["method"], run["variant"]) for run in map(json.loads, lines)}
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(train_variant, method, variant, seed, args)
            for seed, method, variant in itertools.product(args.seeds, args.methods, args.variants)
            if (seed, method, variant) not in finished
        ]
        for future in as_completed(futures):
            if error := future.exception():
                traceback.print_exception(error)
                continue
            line = json.dumps(future.result())
            with args.output.open("a") as file:
                print(line, file=file)
            print(line, flush=True)
    print(describe_machine(), format_summary(pd.read_json(args.output, lines=True)), sep="\n")


if __name__ == "__main__":
    main()
