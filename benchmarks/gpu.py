"""Time a cached epoch and scoring on a GPU against the authors' recipe, with random weights and synthetic audio.

Each line is printed as soon as it is measured. `--tiny` checks the script on a CPU.
"""

import argparse
import copy
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torch.nn.functional as F
import transformers
from harness import DEVICE, describe_machine, get_time, measure_seconds
from peft import get_peft_model
from recipe import Recipe
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_windows
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.methods import Lesson, Method
from rf_prompt_peft.training import ContinualArguments, TaskTrainer
from rf_prompt_peft.training.learner import Learner

XLS_R_SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}
TINY_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
TINY_SHAPE |= {"conv_dim": (8, 8), "conv_kernel": (60, 30), "conv_stride": (60, 90)}
VARIANTS = ("default", "cuda_graphs", "compile")
# The recipe has no cache and no cost per epoch, so a few batches give its rate.
RECIPE_BATCH_COUNT = 4


@dataclass
class Reporter:
    """Prints each measurement with its share of the matrix-product rate, and its speedup over each recipe."""

    flop_counts: dict[str, float]
    matmul_rates: dict[str, float]

    def __post_init__(self) -> None:
        self.baselines: dict[tuple[str, int], dict[str, float]] = {}

    def report(self, run: str, precision: str, stage: str, batch_size: int, clip_seconds: float) -> None:
        share = self.flop_counts[stage] / clip_seconds / self.matmul_rates[precision]
        baselines = self.baselines.setdefault((stage, batch_size), {})
        line = f"batch {batch_size:3} | {stage:7} | {run:24} | {precision:8} | {1000 * clip_seconds:7.3f} ms per clip"
        line += f" | {share:4.0%} of the limit"
        if run == "recipe":
            baselines[precision] = clip_seconds
        else:
            line += "".join(f" | {base / clip_seconds:.1f}x the {name} recipe" for name, base in baselines.items())
        print(line, flush=True)


class LogitsModule(nn.Module):
    """The model with the positional tensor arguments that a CUDA graph requires."""

    def __init__(self, model: AdaptedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, frozen_states: Tensor, query: Tensor) -> Tensor:
        return self.model(frozen_states=frozen_states, query=query).logits


class GraphedTrainer(TaskTrainer):
    """Replays the forward and backward passes of each step from CUDA graphs. All batches must have one size."""

    def capture_graphs(self, batch: dict[str, Tensor]) -> None:
        inputs = batch["frozen_states"], batch["query"]
        self.graphed = torch.cuda.make_graphed_callables(
            LogitsModule(self.model).train(), inputs, allow_unused_input=True
        )

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        logits = self.graphed(inputs["frozen_states"], inputs["query"])
        return F.cross_entropy(logits, inputs["labels"]) + self.model.bank.compute_penalty()


class EpochTimer(transformers.TrainerCallback):
    """Measures the last epoch, with its dev pass and its checkpoint."""

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.start = get_time()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.seconds = get_time() - self.start


def write_task(directory: Path, clip_count: int) -> Task:
    """Write FLAC files of noise, `clip_count` in both train and dev, which is the paper's ratio."""

    def write_clip(index: int) -> Clip:
        path = str(directory / f"{index}.flac")
        soundfile.write(path, np.random.default_rng(index).normal(0, 0.05, WINDOW_SAMPLES), SAMPLE_RATE)
        return Clip(str(index), path, index % 2)

    with ThreadPoolExecutor() as pool:
        clips = list(pool.map(write_clip, range(2 * clip_count)))
    return Task("noise", clips[:clip_count], clips[clip_count:], [])


def create_adapted_copy(backbone: nn.Module) -> AdaptedModel:
    return get_peft_model(copy.deepcopy(backbone), RFPromptConfig())


def count_clip_flops(model: AdaptedModel) -> dict[str, float]:
    """Return one clip's required matrix-product FLOPs in a cached epoch with its dev pass, and in scoring."""
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        features = encode_windows(model.backbone, torch.ones(1, WINDOW_SAMPLES))
        frozen = counter.get_total_flops()
        logits = model(**features).logits
        scoring = counter.get_total_flops()
        logits.sum().backward()
        return {"epoch": counter.get_total_flops() - frozen + scoring - frozen, "scoring": scoring}


def measure_matmul_rate(precision: str, size: int) -> float:
    """Return the FLOP/s of the fastest of ten products of square matrices."""
    left, right = torch.randn(2, size, size, dtype=getattr(torch, precision), device=DEVICE)
    return 2 * size**3 / min(measure_seconds(lambda: left @ right.T) for _ in range(10))


def benchmark_recipe(recipe: Recipe, precision: str, task: Task, batch_size: int, reporter: Reporter) -> None:
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bfloat16")
    recipe.forward = autocast(lambda inputs: Recipe.forward(recipe, inputs).float())
    optimizer, clips = recipe.create_optimizer(), task.train[: RECIPE_BATCH_COUNT * batch_size]
    recipe.train_epoch(optimizer, clips[:batch_size], batch_size)
    recipe.score(clips[:batch_size], batch_size)
    training = measure_seconds(lambda: recipe.train_epoch(optimizer, clips, batch_size))
    scoring = measure_seconds(lambda: recipe.score(clips, batch_size))
    reporter.report("recipe", precision, "epoch", batch_size, (training + scoring) / len(clips))
    reporter.report("recipe", precision, "scoring", batch_size, scoring / len(clips))


def measure_cached_epoch(learner: Learner, task: Task, batch_size: int, variant: str) -> float:
    """Return the seconds per training clip of the second epoch of the library's trainer."""
    args, timer = copy.copy(learner.args), EpochTimer()
    args.per_device_train_batch_size, args.output_dir = batch_size, f"{args.output_dir}/{variant}-{batch_size}"
    trainer_class = GraphedTrainer if variant == "cuda_graphs" else TaskTrainer
    trainer = trainer_class(Lesson(learner.model, task, 0, learner.features), learner.method, args, callbacks=[timer])
    if isinstance(trainer, GraphedTrainer):
        trainer.capture_graphs(next(learner.features.batches(task.train[:batch_size], size=batch_size)))
    trainer.train()
    return timer.seconds / len(task.train)


def measure_scoring(model: AdaptedModel, task: Task, batch_size: int) -> tuple[float, float]:
    """Return the seconds per clip of `Detector.score` on files, and of its model alone on decoded windows."""
    detector = Detector(scorer := CalibratedScorer(model).eval(), batch_size=batch_size)
    paths = [clip.path for clip in task.dev]
    detector.score(paths[:batch_size], first_window=True)
    file_seconds = measure_seconds(lambda: detector.score(paths, first_window=True))
    windows = np.random.default_rng(0).standard_normal((batch_size, WINDOW_SAMPLES), np.float32)
    batch_seconds = min(measure_seconds(lambda: scorer.score_windows(windows)) for _ in range(3))
    return file_seconds / len(paths), batch_seconds / batch_size


def benchmark_variant(learner: Learner, task: Task, batch_size: int, variant: str, reporter: Reporter) -> None:
    precision = learner.args.precision
    reporter.report(variant, precision, "epoch", batch_size, measure_cached_epoch(learner, task, batch_size, variant))
    if variant != "cuda_graphs":
        file_seconds, model_seconds = measure_scoring(learner.model, task, batch_size)
        reporter.report(variant, precision, "scoring", batch_size, file_seconds)
        reporter.report(f"{variant}, model alone", precision, "scoring", batch_size, model_seconds)


def create_learner(backbone: nn.Module, task: Task, directory: str, variant: str, precision: Any) -> Learner:
    args = ContinualArguments(
        output_dir=directory,
        cache_dir=f"{directory}/cache",
        num_train_epochs=2,
        precision=precision,
        torch_compile=variant == "compile",
        activation_checkpointing=False,
        disable_tqdm=True,
    )
    digests = compute_audio_digests((clip.path for clip in (*task.train, *task.dev)), progress=False)
    learner = Learner(create_adapted_copy(backbone), Method(), args, digests)
    learner.features.reserve_cache_entries([*task.train, *task.dev])
    return learner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch_sizes", nargs="+", type=int, default=[32, 64, 16])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["default"])
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--clips", type=int, default=1024, help="the clip count of train, and of dev")
    parser.add_argument("--tiny", action="store_true", help="use a tiny backbone instead of XLS-R 300M's shape")
    args = parser.parse_args()
    if any(args.clips % batch_size for batch_size in args.batch_sizes):
        parser.error("--clips must be a multiple of every batch size")

    rates = {name: measure_matmul_rate(name, 128 if args.tiny else 8192) for name in ("float32", "bfloat16")}
    print(f"{describe_machine()}; {args.clips} clips. An epoch includes its dev pass.")
    print("Limits:", ", ".join(f"{rate / 1e12:.3g} TFLOP/s in {name}" for name, rate in rates.items()), flush=True)
    shape = TINY_SHAPE if args.tiny else XLS_R_SHAPE
    config = transformers.Wav2Vec2Config(**shape, do_stable_layer_norm=True, feat_extract_norm="layer", conv_bias=True)
    with DEVICE:
        backbone = transformers.Wav2Vec2Model(config)
    backbone.to(DEVICE)
    reporter = Reporter(count_clip_flops(create_adapted_copy(backbone)), rates)
    recipe = Recipe(copy.deepcopy(backbone), create_adapted_copy(backbone))
    with tempfile.TemporaryDirectory() as directory:
        task = write_task(Path(directory), args.clips)
        for variant in args.variants:
            learner = create_learner(backbone, task, directory, variant, args.precision)
            for batch_size in args.batch_sizes:
                for precision in rates if variant == args.variants[0] else ():
                    benchmark_recipe(recipe, precision, task, batch_size, reporter)
                benchmark_variant(learner, task, batch_size, variant, reporter)


if __name__ == "__main__":
    main()
