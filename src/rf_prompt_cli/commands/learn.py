"""Teach a detector a new generator or your own real audio from recordings, or create a detector."""

import argparse

_REQUIRED_OPTIONS = ("name", "output_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from rf_prompt_cli.options import add_training_options
    from rf_prompt_peft.training import TeachArguments

    parser.usage = "%(prog)s [DETECTOR] [--real DIR] [--fake DIR] --name NAME --output_dir OUT [options]"
    parser.add_argument("detector", metavar="DETECTOR", nargs="?", help="pretrained, an adapter directory or a Hub id")
    add_training_options(parser, TeachArguments, positional="detector")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_cli.options import get_explicit_options, read_config_options, set_up_training
    from rf_prompt_peft.training import teach
    from rf_prompt_peft.training.effects import format_learn_results

    options = read_config_options(args) | get_explicit_options(args)
    if missing := [f"--{name}" for name in _REQUIRED_OPTIONS if options.get(name, "") == ""]:
        args.command.error(f"the following arguments are required: {', '.join(missing)}")
    with set_up_training(args, options) as (teach_args, prompts, training_args):
        results = teach(teach_args, training_args, prompts, explicit_settings=options)
        if training_args.process_index == 0:
            print(format_learn_results(results))
            print(f"\nThe detector is in {training_args.output_dir}.")
