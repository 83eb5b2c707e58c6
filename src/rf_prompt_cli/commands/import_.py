"""Convert a checkpoint of the paper authors' code to an adapter."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a best_dev_*.pt, after_*.pt or latest.pt")
    parser.add_argument("--model_name_or_path", required=True, help="its backbone: a directory or HUB_ID[@REVISION]")
    parser.add_argument("--output_dir", required=True, type=Path, help="a new or empty directory for the adapter")


def run(args: argparse.Namespace) -> None:
    from peft.utils import CONFIG_NAME

    from rf_prompt_peft.checkpoint import DetectorCheckpoint
    from rf_prompt_peft.conversion.reference import import_checkpoint
    from rf_prompt_peft.errors import OutputError
    from rf_prompt_peft.utils.atomic_io import populate_directory

    staging = args.output_dir / ".partial"
    if args.output_dir.exists() and set(args.output_dir.iterdir()) - {staging}:
        raise OutputError(f"{args.output_dir} is not empty. Choose another `output_dir`.")
    model = import_checkpoint(args.checkpoint, args.model_name_or_path)
    with populate_directory(args.output_dir, staging, last=CONFIG_NAME):
        DetectorCheckpoint(staging).save(model)
    print(f"The adapter is in {args.output_dir}.")
