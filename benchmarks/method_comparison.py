"""Compare methods over several seeds, with a paired interval for each difference.

`run` trains each method, learning rate and seed in its own process, and resumes when repeated. `summarize` selects
each method's learning rate on the dev clips. It reads only each run's results.json, scores.csv and dev_scores.csv.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from tabulate import tabulate

import rf_prompt_cli
from rf_prompt_peft import Detector
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.metrics import SCORES_NAME, equal_error_rate
from rf_prompt_peft.utils.atomic_io import replace_file

DEFAULT_ROWS = ["rf_prompt", "sequential_prompt", "lora", "sequential", "memory"]
# A row is a method's name, optionally with this suffix for `--normalize_prompts true`.
NORMALIZED_SUFFIX = "+normalized"
# Only an epoch that improves on the dev split is saved.
TRAIN_OPTIONS = """
    --num_layers 4 --num_train_epochs 30 --per_device_train_batch_size 16 --save_strategy best
    --per_device_eval_batch_size 32 --num_threads 1 --dataloader_num_workers 0 --disable_tqdm true
""".split()  # noqa: SIM905
DEV_SCORES_NAME = "dev_scores.csv"
RESAMPLE_COUNT = 2000

# The run directories by row and seed.
Runs = dict[str, dict[int, Path]]


def train_run(row: str, learning_rate: float, seed: int, args: argparse.Namespace, train_options: list[str]) -> int:
    """Train one run and score the dev clips of all tasks with its final detector. Return the exit status."""
    directory = args.output_dir / row / f"lr-{learning_rate:g}" / f"seed-{seed}"
    options = {
        "--dataset": args.dataset,
        "--model_name_or_path": args.backbone,
        "--output_dir": directory,
        "--learning_rate": learning_rate,
        "--seed": seed,
        "--method": row.removesuffix(NORMALIZED_SUFFIX),
        "--normalize_prompts": row.endswith(NORMALIZED_SUFFIX),
    }
    with contextlib.redirect_stdout(sys.stderr):
        status = rf_prompt_cli.main(
            ["train", *TRAIN_OPTIONS, *train_options, *map(str, itertools.chain(*options.items()))]
        )
    if status == 0 and not (directory / DEV_SCORES_NAME).exists():
        settings = read_results(directory)["settings"]
        clips = [clip for task in load_tasks(args.dataset, settings["protocol"], seed=seed) for clip in task.dev]
        detector = Detector.from_pretrained(directory / "adapter", precision=settings["precision"])
        results = detector.score([clip.path for clip in clips], first_window=True)
        trials = pd.DataFrame(
            [(clip.utt_id, clip.label, result.score) for clip, result in zip(clips, results, strict=True)],
            columns=["utt_id", "label", "score"],
        )
        # A clip without a verdict has no score in any run.
        replace_file(directory / DEV_SCORES_NAME, trials.dropna().to_csv(index=False).encode())
    return status


def train_runs(args: argparse.Namespace, train_options: list[str]) -> None:
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = {
            pool.submit(train_run, row, rate, seed, args, train_options): f"{row}, learning rate {rate:g}, seed {seed}"
            for rate, row, seed in itertools.product(args.learning_rates, args.rows, args.seeds)
            # The memory is solved in closed form, so it has no learning rate.
            if row != "memory" or rate == args.learning_rates[0]
        }
        for future in as_completed(futures):
            print(f"{futures[future]}: exit status {future.exception() or future.result()}", flush=True)
    sys.exit(max(future.result() for future in futures))


def find_finished_runs(output_dir: Path) -> pd.DataFrame:
    """Return each finished run's settings, directory and pooled EERs."""
    runs = [
        {
            "row": path.parents[2].name,
            "learning_rate": float(path.parents[1].name.removeprefix("lr-")),
            "seed": int(path.parent.name.removeprefix("seed-")),
            "directory": path.parent,
            "dev_eer": read_eer(path),
            "eval_eer": read_eer(path.with_name(SCORES_NAME)),
        }
        for path in sorted(output_dir.glob(f"*/lr-*/seed-*/{DEV_SCORES_NAME}"))
    ]
    order = [*DEFAULT_ROWS, *(run["row"] for run in runs)]
    return pd.DataFrame(sorted(runs, key=lambda run: order.index(run["row"])))


def select_learning_rates(finished: pd.DataFrame) -> Runs:
    """Return each row's runs at the learning rate with the lowest mean dev EER, among those with the most seeds."""
    runs = {}
    for row, group in finished.groupby("row", sort=False):
        rates = group.groupby("learning_rate").dev_eer.agg(["count", "mean"])
        selected = group[group.learning_rate == rates["mean"][rates["count"] == rates["count"].max()].idxmin()]
        runs[row] = dict(zip(selected.seed, selected.directory, strict=True))
    return runs


def read_eer(path: Path) -> float:
    trials = pd.read_csv(path)
    return 100 * equal_error_rate(trials.score, trials.label)


def read_results(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "results.json").read_text())


def resample_eers(path: Path) -> np.ndarray:
    """Return a score file's EER in percent, followed by its EERs on class-stratified resamples of the clips.

    The resamples depend only on the labels, so they are paired across the runs on one dataset.
    """
    trials, rng = pd.read_csv(path), np.random.default_rng(0)
    scores, labels = trials.score.to_numpy(), trials.label.to_numpy()
    classes = trials.groupby("label").indices.values()
    resamples = np.hstack([rng.choice(indices, (RESAMPLE_COUNT, len(indices))) for indices in classes])
    return 100 * np.array([equal_error_rate(scores[rows], labels[rows]) for rows in [slice(None), *resamples]])


def compute_half_width(differences: np.ndarray) -> float:
    """Return the half-width of the 95% interval of a mean difference, from differences of `resample_eers` by seed.

    The variance over seeds and the bootstrap variance over clips are added, with Welch-Satterthwaite degrees of
    freedom. A bootstrap over as few as three seeds would give too narrow an interval.
    """
    seed_count = len(differences)
    seed_variance = differences[:, 0].var(ddof=1) / seed_count
    variance = seed_variance + differences[:, 1:].mean(axis=0).var(ddof=1)
    degrees_of_freedom = (seed_count - 1) * (variance / seed_variance) ** 2 if seed_variance else np.inf
    return stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variance)


def format_table(rows: list[list[Any]], headers: list[str]) -> str:
    return tabulate(rows, headers, "github", disable_numparse=True)


def format_learning_rates(finished: pd.DataFrame) -> str:
    rows = [
        [f"`{row}`", f"{rate:g}", len(group), *map(format_mean, (group.dev_eer, group.eval_eer))]
        for (row, rate), group in finished.groupby(["row", "learning_rate"], sort=False)
    ]
    return format_table(rows, ["Method", "Learning rate", "Seeds", "Pooled dev", "Pooled eval"])


def format_mean(values: pd.Series) -> str:
    return f"{values.mean():.1f} ± {values.std():.1f}"


def format_means(runs: Runs) -> str:
    rows = []
    for row, directories in runs.items():
        values = []
        for directory in directories.values():
            results = read_results(directory)
            metrics = [results[name] for name in ("average_eer", "pooled_eer", "average_forgetting")]
            values.append([*results["eer_matrix"][-1], *metrics, read_eer(directory / DEV_SCORES_NAME)])
        cells = [format_mean(metric) for _, metric in pd.DataFrame(values).items()]
        rows.append([f"`{row}`", len(directories), *cells])
    return format_table(rows, ["Method", "Seeds", *results["tasks"], "Average", "Pooled", "Forgetting", "Pooled dev"])


def format_differences(runs: Runs, scores_name: str) -> str:
    eers = {row: {seed: resample_eers(path / scores_name) for seed, path in runs[row].items()} for row in runs}
    rows = []
    for first, second in itertools.combinations(runs, 2):
        if len(seeds := sorted(eers[first].keys() & eers[second].keys())) > 1:
            differences = np.array([eers[first][seed] - eers[second][seed] for seed in seeds])
            mean, half_width = differences[:, 0].mean(), compute_half_width(differences)
            interval = f"{mean - half_width:+.1f} to {mean + half_width:+.1f}"
            by_seed = ", ".join(f"{difference:+.1f}" for difference in differences[:, 0])
            rows.append([f"`{first}` - `{second}`", f"{mean:+.1f}", interval, by_seed])
    return format_table(rows, ["Difference", "Mean", "95% interval", "By seed"])


def format_convergence(runs: Runs) -> str:
    rows = []
    for row, directories in runs.items():
        curves = [task for directory in directories.values() for task in read_results(directory)["training"]]
        if len(epochs := pd.DataFrame([epoch for curve in curves for epoch in curve["epochs"]])):
            quarters = epochs.groupby(np.ceil(4 * epochs.epoch / epochs.epoch.max())).mean()
            cells = [
                ", ".join(f"{value:.{digits}f}" for value in quarters[name])
                for name, digits in (("dev_eer", 1), ("dev_loss", 2), ("loss", 2))
            ]
            best_epoch = np.median([curve["best_epoch"] for curve in curves])
            rows.append([f"`{row}`", *cells, f"{best_epoch:g} of {epochs.epoch.max():g}"])
    return format_table(rows, ["Method", "Dev EER", "Dev loss", "Training loss", "Median selected epoch"])


def print_summary(output_dir: Path) -> None:
    if (finished := find_finished_runs(output_dir)).empty:
        sys.exit(f"{output_dir} has no finished run. Pass the output_dir of `run`.")
    runs = select_learning_rates(finished)
    sections = {
        "Learning rates. The other tables use each method's best on the dev clips": format_learning_rates(finished),
        "Final EERs in percent: mean ± standard deviation over seeds": format_means(runs),
        "Pooled eval EER, paired by seed and clip": format_differences(runs, SCORES_NAME),
        "Pooled dev EER, paired. It is biased, because it selected the epochs and rates": format_differences(
            runs, DEV_SCORES_NAME
        ),
        "Means over seeds and tasks in each quarter of a task's epochs": format_convergence(runs),
    }
    print(*(f"{title}\n\n{table}" for title, table in sections.items()), sep="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", epilog="Other options are passed to `rf-prompt train`.", allow_abbrev=False)
    run.add_argument("dataset")
    run.add_argument("backbone")
    run.add_argument("output_dir", type=Path)
    run.add_argument("--rows", nargs="+", default=DEFAULT_ROWS, help=f"methods, optionally with {NORMALIZED_SUFFIX}")
    run.add_argument("--learning_rates", type=float, nargs="+", default=[1e-3, 3e-4, 1e-4])
    run.add_argument("--seeds", type=int, nargs="+", default=[2026, 2027, 2028])
    run.add_argument("--processes", type=int, default=1, help="concurrent runs, each with one thread")
    commands.add_parser("summarize").add_argument("output_dir", type=Path)
    args, train_options = parser.parse_known_args()
    if args.command == "run":
        train_runs(args, train_options)
    else:
        print_summary(parser.parse_args().output_dir)


if __name__ == "__main__":
    main()
