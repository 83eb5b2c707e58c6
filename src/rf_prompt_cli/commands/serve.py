"""Run an HTTP service and a web page that classify uploaded recordings."""

import argparse
import os

from rf_prompt_cli.detector_options import add_model_options, add_threshold_option, load_detector


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "detector",
        metavar="DETECTOR",
        nargs="?",
        help="an adapter directory or a Hub id (default: pretrained)",
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="any but a loopback address needs a token in the variable RF_PROMPT_TOKEN (default: %(default)s)",
    )
    parser.add_argument("--port", type=int, default=8000, help="0 selects a free one (default: %(default)s)")
    add_threshold_option(parser)

    limits = parser.add_argument_group("limits")
    for name, kind, default, description in (
        ("max_megabytes", float, 50, "a larger upload gets a 413"),
        ("max_seconds", float, 600, "a longer recording gets a 413"),
        ("max_requests", int, 32, "a request beyond this many concurrent ones gets a 429"),
    ):
        limits.add_argument(
            f"--{name}", type=kind, default=default, metavar="N", help=f"{description} (default: {default})"
        )
    add_model_options(parser)


def run(args: argparse.Namespace) -> None:
    from rf_prompt_peft.errors import RFPromptError
    from rf_prompt_peft.serving.settings import TOKEN_VARIABLE, ServiceSettings
    from rf_prompt_peft.utils.hardware import share_heap_between_threads

    try:
        from rf_prompt_peft.serving.app import create_app
        from rf_prompt_peft.serving.server import bind_socket, run_server
    except ModuleNotFoundError as error:
        raise RFPromptError(
            f"The service needs the module {error.name}. Install the serve extra: run pip install '.[serve]' in the "
            "project's directory."
        ) from error

    # The token is not an option, because other users can read a process's arguments.
    token = os.environ.get(TOKEN_VARIABLE)
    settings = ServiceSettings(args.max_megabytes, args.max_seconds, args.max_requests, token=token)
    # Bound first, so that an unusable address is reported before the detector is loaded.
    with bind_socket(args.host, args.port, has_token=bool(token)) as listener:
        share_heap_between_threads()
        run_server(create_app(load_detector(args), settings), listener)
