"""Run one of the paper's studies, or your own, and write its table."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from rf_prompt_cli.options import add_training_options
    from rf_prompt_peft.studies import SHIPPED_STUDIES
    from rf_prompt_peft.training import RunArguments

    parser.usage = "%(prog)s STUDY --dataset DATASET --output_dir OUT [--seeds SEED...] [--rows NAME...] [options]"
    parser.add_argument("study", metavar="STUDY", help=f"a YAML file, or one of {', '.join(SHIPPED_STUDIES)}")
    parser.add_argument("--seeds", metavar="SEED", type=int, nargs="+", default=[], help="default: the study's")
    parser.add_argument("--rows", metavar="NAME", nargs="+", default=[], help="run only these rows")
    add_training_options(parser, RunArguments)


def run(args: argparse.Namespace) -> None:
    from rf_prompt_cli.options import get_explicit_options, read_config_options, set_up_training
    from rf_prompt_peft.studies import as_markdown, read_study, run_study

    study, config, options = read_study(args.study), read_config_options(args), get_explicit_options(args)
    # These options of the study configure the process, so they apply before the first run.
    process_options = {name: study.options[name] for name in ("num_threads", "use_cpu") if name in study.options}
    with set_up_training(args, process_options | config | options) as (*_, training_args):
        options["output_dir"] = training_args.output_dir
        table = run_study(study, rows=args.rows, seeds=args.seeds, config=config, **options)
        if training_args.process_index == 0:
            print(as_markdown(table), end="")
