"""Show a detector's backbone, method, tasks, threshold and format."""

import argparse
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("detector", metavar="DETECTOR", help="pretrained, an adapter directory or a Hub id")
    parser.add_argument("--revision", help="of a Hub detector, such as task-2")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def run(args: argparse.Namespace) -> None:
    from tabulate import tabulate

    from rf_prompt_peft.checkpoint import DetectorCheckpoint
    from rf_prompt_peft.utils.text import escape_control_characters

    def format_value(value: object) -> str:
        text = ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
        return escape_control_characters(text) or "-"

    info = DetectorCheckpoint.resolve(args.detector, args.revision, with_history=True).describe_detector()
    rows = [(name.replace("_", " "), format_value(value)) for name, value in info.items()]
    print(json.dumps(info, indent=2) if args.json else tabulate(rows, tablefmt="plain", disable_numparse=True))
