"""Compute EER, minDCF, actDCF and Cllr from a score file or a run directory."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_GROUPS = {"by_task": "task", "by_dataset": "dataset", "by_generator": "generator", "common_groups": "common group"}
_COSTS = {"min_dcf": "minDCF", "act_dcf": "actDCF", "cllr": "Cllr"}
_AVERAGES = {"average_eer": "Average EER", "average_forgetting": "Forgetting", "common_average_eer": "Common average"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scores", metavar="SCORES", help="a score file, where higher means real, or a run directory")
    parser.add_argument("--key", metavar="FILE", help="the label file, for a score file without labels")
    parser.add_argument("--subset", help="the key's subset to evaluate, or all (default: eval, if it has subsets)")
    parser.add_argument("--higher_is_fake", action="store_true", help="negate the scores first")
    parser.add_argument("--common_groups", metavar="DATASET", help="also average the EER over its rami eval tasks")
    parser.add_argument("--export", metavar="DIRECTORY", help="write the scores in the official ASVspoof formats")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.metrics import evaluate_scores, export_scores
    from rf_prompt_peft.runs import RunDirectory

    if (run_directory := RunDirectory(Path(args.scores).expanduser())).is_started():
        run_directory.read_results()  # Rejects a newer format, whose scores may be defined differently.
    result = evaluate_scores(args.scores, args.key, args.subset, args.higher_is_fake, args.common_groups)
    if args.export:
        for path in export_scores(result.trials, args.export):
            print(f"Wrote {path}", file=sys.stderr)
    print(json.dumps(result.metrics, indent=2) if args.json else "\n\n".join(_format_metrics(result.metrics)))


def _format_metrics(metrics: dict[str, Any]) -> Iterator[str]:
    from tabulate import tabulate

    from rf_prompt_peft.utils.text import escape_control_characters

    low, high = metrics["eer_interval"]
    summary = {
        "Clips": f"{metrics['real']:,} real, {metrics['fake']:,} fake (subset: {metrics['subset']})",
        "EER": f"{metrics['eer']:.3f}% (95% interval {low:.2f} to {high:.2f})",
        **{title: f"{metrics[key]:.4f}" for key, title in _COSTS.items()},
        **{title: f"{metrics[key]:.3f}%" for key, title in _AVERAGES.items() if metrics.get(key) is not None},
    }
    yield tabulate(summary.items(), tablefmt="plain", disable_numparse=True)
    for key, title in _GROUPS.items():
        if groups := metrics.get(key):
            rows = [[escape_control_characters(name), *group.values()] for name, group in groups.items()]
            headers = [title, "real", "fake", "EER %"]
            yield tabulate(rows, headers, "plain", floatfmt=".3f", intfmt=",", missingval="-", disable_numparse=[0])
