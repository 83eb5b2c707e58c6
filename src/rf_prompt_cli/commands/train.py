"""Learn a dataset's tasks sequentially. Without --dataset, run the demo."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from rf_prompt_cli.options import add_training_options
    from rf_prompt_peft.training import RunArguments

    parser.usage = "%(prog)s [--config FILE] [--dataset DATASET --output_dir OUT] [options]"
    add_training_options(parser, RunArguments)


def run(args: argparse.Namespace) -> None:
    from rf_prompt_cli.options import get_explicit_options, read_config_options, set_up_training
    from rf_prompt_peft import demo
    from rf_prompt_peft.training import run_continual
    from rf_prompt_peft.training.results import format_results

    options = read_config_options(args) | get_explicit_options(args)
    is_demo = "dataset" not in options
    with set_up_training(args, demo.SETTINGS | options if is_demo else options) as (run_args, prompts, training_args):
        results, output_dir = run_continual(run_args, training_args, prompts), training_args.output_dir
        if training_args.process_index == 0:
            print(format_results(results))
            print(f"\nThe detector is in {output_dir}/adapter, with results.json and report.html beside it.")
            if is_demo:
                print(demo.format_next_steps(output_dir))
