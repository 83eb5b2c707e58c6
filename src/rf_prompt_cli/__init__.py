"""The `rf-prompt` command.

It is outside `rf_prompt_peft`, whose import loads torch, so that the top-level help is instant. Each command is a
module with a docstring, `add_arguments(parser)` and `run(args)`, and imports the library only inside those functions.
"""

import argparse
import atexit
import gc
import importlib
import logging
import os
import re
import sys
from collections.abc import Sequence

COMMANDS = (
    *("score", "serve", "learn", "unlearn", "merge", "info", "push", "export"),
    *("demo", "train", "study", "report", "prepare", "evaluate", "import_", "cache"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default the one in `sys.argv`, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
        _configure_garbage_collection()
    try:
        return _run_command(_parse_arguments(argv))
    except KeyboardInterrupt:
        print("rf-prompt: interrupted.", file=sys.stderr)
        return 130


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rf-prompt", description="Continual audio deepfake detection.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module_name in COMMANDS:
        name, module = module_name.removesuffix("_"), importlib.import_module(f"{__name__}.commands.{module_name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run, command=command)
        if name in argv[:1]:
            module.add_arguments(command)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        args.command.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _run_command(args: argparse.Namespace) -> int:
    formatter = _OptionFormatter(args.command)
    _configure_logging(formatter)
    try:
        args.run(args)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirecting also silences Python's flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        from rf_prompt_peft.errors import RFPromptError

        if not isinstance(error, RFPromptError | OSError):
            raise
        print(f"rf-prompt: {formatter.convert_names(str(error))}", file=sys.stderr)
        return 1
    return 0


class _VersionAction(argparse.Action):
    """Reads the package metadata only on request, because other commands need neither it nor its import time."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib import metadata

        try:
            version = metadata.version("rf-prompt-peft")
        except metadata.PackageNotFoundError:
            version = "unknown"
        print(f"rf-prompt {version}")
        parser.exit()


class _OptionFormatter(logging.Formatter):
    """Displays a backticked parameter name as --name if the running command has that option."""

    def __init__(self, command: argparse.ArgumentParser) -> None:
        super().__init__()
        self.flags = {flag for action in command._actions for flag in action.option_strings}

    def convert_names(self, message: str) -> str:
        return re.sub(r"`(\w+)`", lambda match: flag if (flag := f"--{match[1]}") in self.flags else match[0], message)

    def format(self, record: logging.LogRecord) -> str:
        return self.convert_names(super().format(record))


def _configure_garbage_collection() -> None:
    """Skip the full collections during torch's import and at exit, which take two seconds."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, 1000)
    atexit.register(gc.freeze)


def _configure_logging(formatter: logging.Formatter) -> None:
    """Log to standard error: progress from the main process only, and warnings from all."""
    logger = logging.getLogger("rf_prompt_peft")
    logger.handlers = [logging.StreamHandler()]
    logger.handlers[0].setFormatter(formatter)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
