"""Publish a detector, or each task of a run, on the Hugging Face Hub. Existing revisions are not uploaded again."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIRECTORY", type=Path, help="a run directory or an adapter directory")
    parser.add_argument("--hub_model_id", required=True, help="the repository, such as user/detector")
    parser.add_argument("--public", action="store_true", help="make the repository public (default: private)")
    parser.add_argument(
        "--with_state",
        action="store_true",
        help="with --public, also upload the method's state, which learn needs and which can reveal clip features",
    )
    parser.add_argument(
        "--base_model", metavar="HUB_ID[@REVISION]", help="the Hub id of a backbone that was a local directory"
    )
    parser.add_argument("--license", help="the card's license, such as mit (default: the repository's, or unknown)")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.checkpoint import DetectorCheckpoint
    from rf_prompt_peft.errors import CheckpointError
    from rf_prompt_peft.hub import Destination, push_detectors
    from rf_prompt_peft.runs import RunDirectory

    if DetectorCheckpoint(args.directory).exists():
        adapters = [args.directory]
    elif (run_directory := RunDirectory(args.directory)).read_task_results():
        adapters = run_directory.list_adapters()
    else:
        raise CheckpointError(f"{args.directory} holds no detector. Pass a run directory or an adapter directory.")
    destination = Destination(args.hub_model_id, args.public, args.base_model, args.with_state, license=args.license)
    repo_id = push_detectors(adapters, destination)
    print(f"The detector is on the Hub as {repo_id}.")
