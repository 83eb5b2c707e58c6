"""Time training and scoring against the authors' recipe, and against another checkout. Run it on an idle machine."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from checkout import compare_demos, compare_memories
from flops import Comparison, count_flops, format_comparisons, measure_matmul_rate
from harness import (
    BACKBONES,
    DEVICE,
    describe_machine,
    get_backbone_path,
    measure_seconds,
    run_in_new_process,
    run_training,
    write_random_backbone,
    write_task,
)
from peft import get_peft_model
from recipe import Recipe

from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.utils.hardware import supports_bfloat16, supports_int8

# The methods that the recipe implements, and their prompts.
PROMPTS = {"rf_prompt": "rf_prompt", "sequential": "none"}
# The number of layers in commit f7352df's default memory, and in its demo.
MEMORY_LAYER_COUNT, DEMO_LAYER_COUNT = 8, 2


def time_recipe(dataset: Path, backbone: str, method: str, batch_size: int) -> tuple[float, float]:
    """Return the seconds of an epoch with its dev pass, and of that pass alone, which is the recipe's scoring."""
    (task,) = load_tasks(str(dataset))
    adapted = get_peft_model(load_backbone(backbone), RFPromptConfig(prompts=PROMPTS[method]))
    recipe = Recipe(load_backbone(backbone), adapted)
    del adapted
    optimizer = recipe.to(DEVICE).create_optimizer()
    recipe.train_epoch(optimizer, task.eval, batch_size)
    training = measure_seconds(lambda: recipe.train_epoch(optimizer, task.train, batch_size))
    scoring = measure_seconds(lambda: recipe.score(task.dev, batch_size))
    return training + scoring, scoring


def time_scoring(dataset: Path, adapter: Path, precision: str) -> float:
    (task,) = load_tasks(str(dataset))
    detector = Detector.from_pretrained(adapter, precision=precision)
    detector.score([clip.path for clip in task.eval], first_window=True)
    return measure_seconds(lambda: detector.score([clip.path for clip in task.dev], first_window=True))


def compare_with_recipe(name: str, dataset: Path, directory: Path, args: argparse.Namespace) -> Iterator[Comparison]:
    """Yield the seconds per clip. An epoch's are those of one training clip and one dev clip."""
    backbone = get_backbone_path(name, directory)
    flops = count_flops(backbone, RFPromptConfig(prompts=PROMPTS[args.method]))
    cached_epoch_flops = 2 * flops.forward + flops.backward
    recipe_seconds, recipe_memory = run_in_new_process(time_recipe, dataset, backbone, args.method, args.batch)
    recipe_epoch, recipe_scoring = (seconds / args.clips for seconds in recipe_seconds)
    for precision in args.precisions:
        run_directory = directory / f"{name}-{precision}"
        options = ["--method", args.method, "--precision", precision, "--num_train_epochs", 2]
        options += ["--per_device_train_batch_size", args.batch]
        epochs, peak_memory = run_in_new_process(run_training, dataset, backbone, run_directory, *options)
        scoring, _ = run_in_new_process(time_scoring, dataset, run_directory / "adapter", precision)
        memory_note = f"peak {recipe_memory:.1f} and {peak_memory:.1f} GB"
        for workload, baseline_seconds, seconds, *flops_and_note in (
            ("scoring", recipe_scoring, scoring, flops.scoring),
            ("first epoch", recipe_epoch, epochs[0], cached_epoch_flops + 2 * flops.frozen),
            ("later epochs", recipe_epoch, epochs[1], cached_epoch_flops, memory_note),
        ):
            yield Comparison(f"{name}, {workload}", precision, baseline_seconds, seconds / args.clips, *flops_and_note)


def run_comparisons(directory: Path, args: argparse.Namespace) -> Iterator[tuple[str, list[Comparison]]]:
    """Yield each table's title and rows as soon as they are measured."""
    dataset = write_task(directory / "dataset", args.clips)
    for name in args.backbones:
        yield "Against the recipe, per clip", list(compare_with_recipe(name, dataset, directory, args))
    if args.baseline:
        backbone = write_random_backbone("w2v-bert", directory, MEMORY_LAYER_COUNT)
        rows = compare_memories(args.baseline, backbone, dataset / "task", directory, args.precisions)
        yield "Against the baseline's default W2V-BERT memory, per clip", list(rows)
    if args.baseline and args.demo_tasks:
        backbone = write_random_backbone("base", directory, DEMO_LAYER_COUNT) if args.offline else BACKBONES["base"]
        yield "Against the baseline's demo", [compare_demos(args.baseline, backbone, args.demo_tasks, directory)]


def parse_checkout(text: str) -> Path:
    if not Path(text, "src/rf_prompt_peft/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no src/rf_prompt_peft. Pass a checkout of this project.")
    return Path(text)


def main() -> None:
    native_precisions = ["bfloat16" if supports_bfloat16(DEVICE) else "float32", *["int8"] * supports_int8(DEVICE)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="*", choices=BACKBONES, default=["xls-r"], help="for the recipe's rows")
    parser.add_argument("--precisions", nargs="+", choices=["bfloat16", "float32", "int8"], default=native_precisions)
    parser.add_argument("--method", choices=PROMPTS, default="rf_prompt")
    parser.add_argument("--clips", type=int, default=8, help="the clip count of train, and of dev")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--baseline", type=parse_checkout, help="a checkout, which adds the memory's and demo's rows")
    parser.add_argument("--demo_tasks", type=int, choices=range(5), default=1, help="the demo's number of tasks")
    parser.add_argument(
        "--offline", action="store_true", help="run the demo on random weights; its EER is then meaningless"
    )
    args = parser.parse_args()

    print(f"{describe_machine()}; {args.clips} clips, batch {min(args.batch, args.clips)}.")
    rates = (f"{measure_matmul_rate(name) / 1e9:.0f} in {name}" for name in args.precisions)
    print(f"The limit, in billions of matrix-product operations per second: {', '.join(rates)}.", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        for title, comparisons in run_comparisons(Path(directory), args):
            print(f"\n{title}:\n\n{format_comparisons(comparisons)}", flush=True)


if __name__ == "__main__":
    main()
