"""Write one memory with the tasks of several. A task that they share counts once. It needs no audio."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("detectors", metavar="DETECTOR", nargs="+", help="adapter directories, Hub ids or pretrained")
    parser.add_argument("--output_dir", required=True, help="a new or empty directory")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.checkpoint import merge_detectors

    history = merge_detectors(args.detectors, args.output_dir)
    print(f"The detector is in {args.output_dir}. Its tasks: {', '.join(repr(task.name) for task in history.tasks)}")
