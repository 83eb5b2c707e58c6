"""Classify recordings as real or fake. A higher score means real."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rf_prompt_cli.detector_options import add_model_options, add_threshold_option, load_detector

if TYPE_CHECKING:
    from tqdm import tqdm

    from rf_prompt_peft import Detector
    from rf_prompt_peft.detection import Result
    from rf_prompt_peft.detection.sharding import Recordings, Shard

_PROGRESS_DELAY_SECONDS = 2
_MODEL_SUFFIXES = (".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".onnx")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [DETECTOR] PATH... [options]"
    parser.add_argument(
        "detector",
        metavar="DETECTOR",
        help="an adapter directory, a Hub id or pretrained, the default if the first argument is a file or alone",
    )
    paths = parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="audio or video files, or directories of them"
    )
    # With nargs="*", argparse would reject paths that follow an option.
    paths.required, paths.default = False, []
    parser.add_argument("--first_window", action="store_true", help="score only the first 4 s, as the paper does")

    output = parser.add_argument_group("output")
    output.add_argument("--output", type=_parse_output_path, metavar="FILE", help="also write a .csv or .json file")
    formats = output.add_mutually_exclusive_group()
    for name in ("csv", "json"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"print {name.upper()}, not a table"
        )
    output.add_argument("--timeline", type=Path, metavar="DIR", help="draw each recording's scores over time")

    verdicts = parser.add_argument_group("verdicts")
    threshold_options = verdicts.add_mutually_exclusive_group()
    add_threshold_option(threshold_options)
    threshold_options.add_argument(
        "--false_alarm_rate", type=float, metavar="RATE", help="set the threshold on --real, such as 0.05"
    )
    verdicts.add_argument("--real", metavar="DIR", help="real recordings like yours, for --false_alarm_rate")
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    if (args.false_alarm_rate is None) != (args.real is None):
        args.command.error("--false_alarm_rate and --real go together")
    _assign_positional_arguments(args)

    from rf_prompt_cli.result_writers import WRITERS
    from rf_prompt_peft.audio.inputs import iterate_recordings
    from rf_prompt_peft.detection.sharding import join_job
    from rf_prompt_peft.errors import InvalidAudioError
    from rf_prompt_peft.utils.atomic_io import replace_text_file
    from rf_prompt_peft.utils.text import escape_control_characters

    shard = join_job(args.device)
    detector = load_detector(args)
    if args.real:
        detector = _fit_threshold(detector, args, is_main_rank=not (shard and shard.rank))
    recordings = list(iterate_recordings(args.paths))
    if shard and shard.rank:
        shard.send_results(recordings, partial(detector.stream, first_window=args.first_window))
        return

    unscored_count = 0
    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as stack:
        targets = [(args.format or "table", sys.stdout)]
        if args.output:
            # Resolved, so that a link's target is replaced and the link stays.
            file = stack.enter_context(replace_text_file(args.output.resolve()))
            targets.append((args.output.suffix[1:].lower(), file))
        writers = [stack.enter_context(contextlib.closing(WRITERS[kind](file))) for kind, file in targets]
        for number, result in enumerate(_stream_results(detector, recordings, shard, args.first_window), 1):
            for writer in writers:
                writer.write(result)
            if result.reason:
                unscored_count += 1
                print(escape_control_characters(result.reason), file=sys.stderr)
            elif args.timeline:
                from rf_prompt_peft.detection.timeline import draw_timeline

                args.timeline.mkdir(parents=True, exist_ok=True)
                # Numbered, because recordings in different directories may share a name.
                draw_timeline(
                    result, args.timeline / f"{number}-{Path(result.path).stem[:60]}.png", detector.threshold
                )
        if args.output and args.output.exists() and unscored_count == writers[0].row_count:
            # The partial file has no scores. It is deleted after it is closed.
            cleanup.callback(Path(file.name).unlink)
            raise InvalidAudioError(f"No recording got a verdict, so {args.output} was not replaced.")
    if unscored_count:
        raise InvalidAudioError(f"{unscored_count:,} of {writers[0].row_count:,} recordings got no verdict.")


def _assign_positional_arguments(args: argparse.Namespace) -> None:
    """Move a first argument that is audio to `paths`. One that may be a mistyped detector stays the detector."""
    first = Path(args.detector)
    if first.is_file() and first.suffix.lower() in _MODEL_SUFFIXES:
        args.command.error(f"{first} is one file of a model. Pass an adapter directory as DETECTOR.")
    if not args.paths and (not first.exists() or (first / "adapter_config.json").exists()):
        args.command.error(f"{first} is not a recording or a directory of recordings. Pass one as PATH.")
    if not args.paths or (first.exists() and not first.is_dir()):
        args.detector, args.paths = None, [args.detector, *args.paths]


def _stream_results(
    detector: "Detector", recordings: "Recordings", shard: "Shard | None", first_window: bool
) -> Iterator["Result"]:
    window_counter = itertools.count(1)
    with _create_progress_bar("Scoring", "file", len(recordings)) as bar:

        def show_window() -> None:
            bar.set_postfix(windows=next(window_counter), refresh=False)
            bar.update(0)

        score = partial(detector.stream, first_window=first_window, on_window=show_window)
        for result in shard.gather_results(recordings, score) if shard else score(recordings):
            bar.clear()
            yield result
            bar.update()


def _create_progress_bar(description: str, unit: str, total: int | None = None) -> "tqdm":
    """The bar appears only on a terminal, after `_PROGRESS_DELAY_SECONDS`."""
    from tqdm import tqdm

    return tqdm(
        desc=description, total=total, unit=unit, delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=None, miniters=0
    )


def _fit_threshold(detector: "Detector", args: argparse.Namespace, is_main_rank: bool) -> "Detector":
    with _create_progress_bar("Fitting the threshold", "window") as bar:
        detector = detector.with_false_alarm_rate(
            args.false_alarm_rate, args.real, first_window=args.first_window, on_window=bar.update
        )
    if is_main_rank:
        print(f"To use this threshold again, pass --threshold={detector.threshold!r}", file=sys.stderr)
    return detector


def _parse_output_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".csv", ".json"):
        raise argparse.ArgumentTypeError(f"{text} must end in .csv or .json")
    return Path(text)
