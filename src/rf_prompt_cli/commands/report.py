"""Write the report of one run, or a comparison of several, as one HTML page."""

import argparse
from pathlib import Path

_COMPARISON_NAME = "comparison.html"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="the output directory of a finished run")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        help=f"the HTML file (default: RUN/report.html for one run, {_COMPARISON_NAME} for several)",
    )
    parser.add_argument("--figures", metavar="DIR", type=Path, help="also save each plot in DIR, as PNG and PDF")


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.report import REPORT_NAME, write_report

    output = args.output or (args.runs[0] / REPORT_NAME if len(args.runs) == 1 else Path(_COMPARISON_NAME))
    write_report(args.runs, output, args.figures)
    print(output)
