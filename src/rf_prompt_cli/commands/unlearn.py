"""Write a memory without one of its tasks. It needs no audio."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("detector", metavar="DETECTOR", help="an adapter directory or Hub id; not modified")
    parser.add_argument("--name", required=True, help="the task to remove; `rf-prompt info` lists them")
    parser.add_argument("--output_dir", required=True, help="a new or empty directory")
    parser.add_argument("--revision", help="of a Hub detector, such as task-2")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.checkpoint import unlearn_task

    history = unlearn_task(args.detector, args.name, args.output_dir, args.revision)
    print(f"The detector is in {args.output_dir}. Its tasks: {', '.join(repr(task.name) for task in history.tasks)}")
