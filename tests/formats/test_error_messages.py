"""Truncated, too recent or unreachable inputs cause a one-line error that names the cause and a remedy."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import loopback_hub
import pytest
import tiny
import torch
from formats import make
from fresh_process import run_steps
from safetensors.torch import save_file

WEIGHTS, CONFIG, STATE = "adapter_model.safetensors", "adapter_config.json", "method.safetensors"
UPGRADE_MESSAGE = "format version 99.* Upgrade rf-prompt-peft"


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def set_future_version(path):
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99, "unknown_field": 1}))
    elif path.suffix == ".md":
        path.write_text(path.read_text().replace("rf_prompt_format: 1", "rf_prompt_format: 99"))
    else:
        save_file({"format_version": torch.tensor(99), "unknown_field": torch.ones(1)}, path)


TRAIN = *make.MEMORY, "--method", "sequential", "--num_train_epochs", "1", "--output_dir", "out"
COMMANDS = {
    "score": lambda name: ["score", name, "audio/eval", "--first_window"],
    "learn": lambda name: ["learn", name, *make.LEARN[2:], "--output_dir", "out"],
    "push": lambda name: ["push", name, "--hub_model_id", "me/pushed"],
    "evaluate": lambda name: ["evaluate", name],
    "resume": lambda name: [*make.MEMORY, "--output_dir", name],
    "dataset": lambda name: [*TRAIN, "--dataset", name],
    "backbone": lambda name: [*TRAIN, "--model_name_or_path", name],
    "moved": lambda name: ["score", "learned", "audio/eval", "--model_name_or_path", name],
}
# By directory name: its source, the files to modify, the modification, the commands that reject it, and their message.
INVALID_INPUTS = {
    "truncated-weights": ("run/adapter", WEIGHTS, truncate_file, "score learn push", f"{WEIGHTS} is truncated.* Copy"),
    "no-weights": ("run/adapter", WEIGHTS, Path.unlink, "score learn push", f"{WEIGHTS} is missing. Copy"),
    "truncated-config": (
        "run/adapter",
        CONFIG,
        truncate_file,
        "score learn push",
        "cannot be read as an adapter .* Copy",
    ),
    "truncated-history": ("run/adapter", "history.json", truncate_file, "learn push", "history.json is corrupt. Copy"),
    "truncated-state": ("run/adapter", STATE, truncate_file, "learn push", f"{STATE} .* Copy"),
    "truncated-backbone": ("backbone", "*.safetensors", truncate_file, "backbone moved", "cannot be loaded .*model"),
    "truncated-dataset": ("dataset", "*.parquet", truncate_file, "dataset", r"\.parquet.* `rf-prompt prepare`"),
    "future-adapter": ("run/adapter", CONFIG, set_future_version, "score learn push", UPGRADE_MESSAGE),
    "future-history": ("run/adapter", "history.json", set_future_version, "learn push", UPGRADE_MESSAGE),
    "future-state": ("run/adapter", STATE, set_future_version, "learn", UPGRADE_MESSAGE),
    "future-run": ("run", "r*.json", set_future_version, "resume evaluate push", UPGRADE_MESSAGE),
    "future-dataset": ("dataset", "README.md", set_future_version, "dataset", UPGRADE_MESSAGE),
}
HUB_SOURCES = {"score": "run/adapter", "learn": "run/adapter", "backbone": "backbone", "dataset": "dataset"}
HUB_ERRORS = {
    "gated": "is gated. Request access",
    "absent": "nor a Hub repository that you can access. Check the name",
    "offline": "the Hub cannot be reached. Check the path, or the network",
}
CASES = {
    **{(command, name): case[4] for name, case in INVALID_INPUTS.items() for command in case[3].split()},
    **{
        (command, f"me/{cause}-{command}"): f"me/{cause}-{command} cannot be loaded: it .*{message}"
        for cause, message in HUB_ERRORS.items()
        for command in HUB_SOURCES
    },
    ("backbone", "me/empty"): r"me/empty cannot be loaded \(.*model",
    ("moved", "/no/such/directory"): "is not a directory, nor a Hub id. Check the path",
    ("score", "orphan"): "backbone of orphan is no longer at /no/such/directory. Pass .*--model_name",
}


def build_download_steps(attempt):
    steps = {f"{attempt} {command}": COMMANDS[command](f"me/open-{command}") for command in HUB_SOURCES}
    for name in list(steps)[1:]:
        steps[name] += ["--output_dir", name, "--data_root", "."]
    return steps


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    directory = tmp_path_factory.mktemp("errors")
    make.copy_directory(make.HERE / "v1", directory, make.ROOT, directory.as_posix())
    tiny.write_recordings(directory / "speech")
    make.copy_directory(make.HERE / "v1/learned", directory / "orphan", f"{make.ROOT}/backbone", "/no/such/directory")
    for name, (source, pattern, modify_file, *_) in INVALID_INPUTS.items():
        for path in list(shutil.copytree(directory / source, directory / name).rglob(pattern)):
            modify_file(path)

    steps = {f"{command} {name}": COMMANDS[command](name) for command, name in CASES}
    offline = {name: steps.pop(name) for name in list(steps) if "offline" in name}
    with loopback_hub.serve() as hub:
        for command, source in HUB_SOURCES.items():
            paths = filter(Path.is_file, (directory / source).rglob("*"))
            files = {path.relative_to(directory / source).as_posix(): path.read_bytes() for path in paths}
            hub.repos[f"me/gated-{command}"] = loopback_hub.Repo(private=False, files=files, gated=True)
            hub.repos[f"me/open-{command}"] = loopback_hub.Repo(private=False, files=files)
        hub.repos["me/empty"] = loopback_hub.Repo(private=False)
        del hub.repos["me/open-learn"].files["history.json"]  # it is optional
        environment = hub.get_environment(directory / "home") | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        outcomes = run_steps(steps | build_download_steps("first"), directory, environment)
    # The server's port is closed now. Without the patch, the client would sleep between retries.
    offline = {
        "disable sleep": "import time; time.sleep = lambda seconds: None",
        **offline,
        "push": COMMANDS["push"]("run"),
        "score at revision": COMMANDS["score"]("first backbone/adapter"),
    }
    outcomes |= run_steps(offline | build_download_steps("again"), directory, environment)
    return SimpleNamespace(outcomes=outcomes, repos=hub.repos, directory=directory)


@pytest.mark.parametrize(("command", "name"), CASES)
def test_error_is_one_line_with_cause_and_remedy(scenario, command, name):
    outcome = scenario.outcomes[f"{command} {name}"]
    (line,) = [line for line in outcome.err.splitlines() if "held out" not in line]
    assert outcome.status == 1 and re.match(f"rf-prompt: .*{CASES[command, name]}", line)


@pytest.mark.parametrize("command", HUB_SOURCES)
def test_downloaded_files_load_offline(scenario, command):
    first, again = (scenario.outcomes[f"{attempt} {command}"] for attempt in ("first", "again"))
    assert first.status == again.status == 0, again.err
    assert again.out == first.out.replace("first", "again")


@pytest.mark.parametrize("attempt", ["first", "again"])
def test_hub_backbones_commit_is_recorded_as_revision(scenario, attempt):
    config = json.loads((scenario.directory / f"{attempt} backbone/adapter" / CONFIG).read_text())
    assert config["revision"] == scenario.repos["me/open-backbone"].refs["main"]
    assert scenario.outcomes["score at revision"].status == 0, scenario.outcomes["score at revision"].err


def test_invalid_detector_is_not_published(scenario):
    assert "me/pushed" not in scenario.repos


def test_offline_push_reports_network_error(scenario):
    assert re.fullmatch(
        r"rf-prompt: Pushing to me/pushed failed \(.*\)\. Check the network.*\n", scenario.outcomes["push"].err
    )
