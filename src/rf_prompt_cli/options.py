"""The options of the training commands, which are the fields of the library's argument classes.

This module imports torch, so a command imports it only inside `add_arguments` and `run`.
"""

import argparse
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from transformers import TrainingArguments

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.training import ContinualArguments
from rf_prompt_peft.training.options import Option, build_arguments, get_options, read_config
from rf_prompt_peft.utils.hardware import disable_heap_trimming, set_thread_count


def add_training_options(parser: argparse.ArgumentParser, task_class: type, positional: str = "") -> None:
    """Add --config and an option for each field, except `positional`, which the command adds itself."""
    classes = {"what to learn": task_class, "prompts": PromptSettings, "training": ContinualArguments}
    parser.epilog = "All other options of transformers' TrainingArguments are also accepted."
    parser.set_defaults(argument_classes=tuple(classes.values()))
    parser.add_argument("--config", metavar="FILE", help="a YAML file that contains any of these options")
    for title, argument_class in classes.items():
        group = parser.add_argument_group(title)
        for name, option in get_options([argument_class]).items():
            if name != positional:
                _add_option(group, name, option)


def get_explicit_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options that are on the command line, even those that equal their defaults."""
    values = {name: getattr(args, name) for name in get_options(args.argument_classes)}
    return {name: value for name, value in values.items() if value is not None}


def read_config_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options in the --config file, if one is given."""
    return read_config(args.config) if args.config else {}


@contextlib.contextmanager
def set_up_training(args: argparse.Namespace, options: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Configure this process, and yield instances of the task class, `PromptSettings` and `ContinualArguments`."""
    if not options.get("output_dir"):
        args.command.error("the following arguments are required: --output_dir")
    *_, training_args = arguments = build_arguments(args.argument_classes, options)
    disable_heap_trimming()
    set_thread_count(training_args.num_threads)
    # Accelerate passes this deprecated argument to torch, and the user cannot prevent it.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    yield arguments
    training_args.distributed_state.destroy_process_group()


def _add_option(group: argparse._ArgumentGroup, name: str, option: Option) -> None:
    def convert_text(text: str) -> Any:
        try:
            return option.convert(text)
        except InvalidArgumentError as error:
            raise argparse.ArgumentTypeError(str(error).replace(f"`{name}`", "the value")) from error

    metavar = f"{{{','.join(option.choices)}}}" if option.choices else "VALUE"
    settings: dict[str, Any] = {"dest": name, "type": convert_text, "metavar": metavar}
    if bool in option.types:
        settings |= {"nargs": "?", "const": True}
        negations = {f"--no_{name}", f"--no_{name}".replace("_", "-")}
        group.add_argument(*sorted(negations), dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
    elif option.parsed_type is list:
        settings |= {"nargs": "+", "type": str}
    group.add_argument(f"--{name}", help=_format_help(option), **settings)
    if "_" in name:
        group.add_argument(f"--{name.replace('_', '-')}", help=argparse.SUPPRESS, **settings)


def _format_help(option: Option) -> str:
    field = option.field
    if field is TrainingArguments.__dataclass_fields__.get(field.name) or "help" not in field.metadata:
        return argparse.SUPPRESS
    default = "" if field.default in (None, "", -1) else f" Default: {field.default!r}."
    return f"{field.metadata['help']}{default}".replace("%", "%%")
