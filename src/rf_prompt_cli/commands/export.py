"""Write a detector as one ONNX file, from waveform to calibrated score."""

import argparse
from pathlib import Path

from rf_prompt_cli.detector_options import add_location_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("detector", metavar="DETECTOR", help="an adapter directory, a Hub id or 'pretrained'")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE.onnx", help="the file to write")
    parser.add_argument("--precision", choices=("float32", "int8"), default="float32", help="default: float32")
    add_location_options(parser)


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.conversion.onnx import export_onnx

    difference = export_onnx(
        args.detector, args.output, precision=args.precision, revision=args.revision, backbone=args.model_name_or_path
    )
    print(f"Wrote {args.output}. On three test clips, its scores are within {difference:.2g} of torch's in float32.")
