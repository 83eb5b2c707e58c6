"""The options with which `score`, `serve` and `export` load a detector."""

import argparse
import contextlib
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rf_prompt_peft import Detector


def add_location_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--revision", help="of a Hub detector, such as task-2")
    group.add_argument(
        "--model_name_or_path", help="the backbone, if it is not at the location in the detector's config"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    model = parser.add_argument_group("model")
    add_location_options(model)
    model.add_argument("--precision", choices=("auto", "bfloat16", "float32", "int8"), default="auto")
    model.add_argument("--device", help="default: cuda if there is one, otherwise cpu")
    model.add_argument(
        "--batch_size", type=int, metavar="N", help="windows in one forward pass (default: 4, or up to 64 on a GPU)"
    )


def add_threshold_option(group: argparse._ActionsContainer) -> None:
    group.add_argument("--threshold", type=_parse_threshold, help="scores above it are real (default: the detector's)")


def load_detector(args: argparse.Namespace) -> "Detector":
    """Configure this process's heap and threads, and load `args.detector`."""
    from rf_prompt_peft import Detector
    from rf_prompt_peft.utils.hardware import disable_heap_trimming, set_thread_count

    disable_heap_trimming()
    set_thread_count()
    detector = Detector.from_pretrained(
        args.detector,
        revision=args.revision,
        precision=args.precision,
        device=args.device,
        backbone=args.model_name_or_path,
        batch_size=args.batch_size,
    )
    if args.threshold is not None:
        detector.threshold = args.threshold
    return detector


def _parse_threshold(text: str) -> float:
    with contextlib.suppress(ValueError):
        if not math.isnan(threshold := float(text)):
            return threshold
    raise argparse.ArgumentTypeError("must be a number")
