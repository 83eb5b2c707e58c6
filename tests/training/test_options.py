"""The command-line parser, the conversion of option values, and the argument dataclasses."""

import argparse
import copy
import dataclasses
import logging
import subprocess
import sys

import pytest

from rf_prompt_cli import main
from rf_prompt_cli.commands import cache, train
from rf_prompt_cli.options import get_explicit_options
from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.training import ContinualArguments, RunArguments
from rf_prompt_peft.training.options import build_arguments

CLASSES = RunArguments, PromptSettings, ContinualArguments


@pytest.fixture(scope="module")
def parser():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    train.add_arguments(parser)
    return parser


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {}),
        ("--seed 2026 --learning-rate=1e-3", {"seed": 2026, "learning_rate": 1e-3}),
        ("--bf16 --tf32 --final_layer_norm False", {"bf16": True, "tf32": True, "final_layer_norm": False}),
        ("--no_inherit_expert --no-orthogonal-init", {"inherit_expert": False, "orthogonal_init": False}),
        ("--unknown_option", None),
        ("--routing hard", None),
        ("--seed 1.5", None),
        ("--include_for_metrics loss inputs", {"include_for_metrics": ["loss", "inputs"]}),
        ("--report_to none --lr_scheduler_kwargs {}", {"report_to": "none", "lr_scheduler_kwargs": "{}"}),
    ],
)
def test_parser_returns_typed_explicit_options(parser, command_line, expected):
    if expected is None:
        with pytest.raises(SystemExit, match="2"):
            parser.parse_args(command_line.split())
    else:
        assert get_explicit_options(parser.parse_args(command_line.split())) == expected


def test_help_hides_inherited_training_arguments(parser):
    text = parser.format_help()
    assert all(flag in text for flag in ("--output_dir", "--push_to_hub", "--routing {soft,uniform}"))
    assert not any(flag in text for flag in ("--adam_beta1", "--output-dir", "--no_bf16"))


@pytest.mark.parametrize("argv", [["--help"], ["score", "--help"], ["cache", "--help"]])
def test_light_help_does_not_import_torch(argv):
    code = "import sys, rf_prompt_cli; sys.modules['torch'] = None; rf_prompt_cli.main()"
    assert subprocess.run([sys.executable, "-c", code, *argv], capture_output=True).returncode == 0


@pytest.mark.parametrize("argv", [["train", "--dataset", "data"], ["study", "table_1"], ["learn", "--real", "real"]])
def test_missing_output_dir_is_usage_error(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "--output_dir" in capsys.readouterr().err.splitlines()[-1]


def test_messages_display_only_the_running_commands_options_as_flags(monkeypatch, capsys):
    def run(args):
        logging.getLogger("rf_prompt_peft.test").warning("Set `%s`.", "cache_dir")
        raise InvalidArgumentError("`clear`, `seed`, `rf-prompt cache`")

    monkeypatch.setattr(cache, "run", run)
    assert main(["cache"]) == 1
    assert capsys.readouterr().err == "Set --cache_dir.\nrf-prompt: --clear, `seed`, `rf-prompt cache`\n"


def test_build_arguments_accepts_typed_and_string_values(tmp_path):
    options = {"dataset": tmp_path, "protocol": 1, "num_layers": "2", "inherit_expert": "no", "seed": None}
    options |= {"learning_rate": "1e-2", "weight_decay": 0, "logging_strategy": False, "use_cpu": True}
    run, prompts, args = build_arguments(CLASSES, options)
    assert (run.dataset, run.protocol, prompts.num_layers, prompts.inherit_expert) == (str(tmp_path), "1", 2, False)
    assert (args.seed, args.learning_rate, args.weight_decay, args.logging_strategy) == (2026, 1e-2, 0, "no")


@pytest.mark.parametrize(
    ("name", "value"),
    [("sed", 1), ("seed", True), ("seed", 2.5), ("seed", [1]), ("bf16", 2), ("routing", "hard"), ("optim", "none")],
)
def test_build_arguments_rejects_invalid_options(name, value):
    with pytest.raises(InvalidArgumentError, match=f"(?i){name}"):
        build_arguments(CLASSES, {name: value, "use_cpu": True})


def test_copies_of_arguments_keep_all_values(tmp_path, monkeypatch):
    # The validation rejects `torch_compile` on a CPU.
    monkeypatch.setattr(ContinualArguments, "validate", lambda self: None)
    values = {"push_to_hub": True, "torch_compile": True, "bf16": True, "activation_checkpointing": None}
    args = ContinualArguments(str(tmp_path), use_cpu=True, **values)
    expected = args.to_dict()
    assert expected.items() >= (values | {"optim": "adam", "torch_compile_backend": None}).items()
    for other in (dataclasses.replace(args), copy.copy(args), copy.deepcopy(args), ContinualArguments(**expected)):
        assert other.to_dict() == expected and other.mixed_precision == "no"
