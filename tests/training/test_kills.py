"""Fault injection into real processes. `benchmarks/kills.py` does the same for every method."""

import pytest
import tiny
from filelock import FileLock

from rf_prompt_cli import main

kills = pytest.importorskip("kills", reason="needs Unix")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return kills.create_cases(tmp_path_factory.mktemp("kills"))


@pytest.mark.parametrize("case", ["rf_prompt", "learn-2"])
def test_resumed_run_is_byte_identical_after_faults(cases, case, tmp_path):
    command, process_count = cases[case]
    faults = kills.inject_faults([*command, "--num_train_epochs", "2"], tmp_path, 3, case, process_count)
    assert sorted(fault.kind for fault in faults) == sorted(kills.FAULT_KINDS)


@pytest.mark.parametrize("command_name", ["unlearn", "merge"])
def test_editing_survives_kill_at_each_file_operation(tiny_backbone, tmp_path, command_name):
    for seed, name in enumerate("ab"):
        options = *tiny.write_recordings(tmp_path / f"audio-{name}", seed), "--model_name_or_path", tiny_backbone
        assert main(tiny.build_learn_command(name, tmp_path / name, *options)) == 0
    command = ["merge", str(tmp_path / "a"), str(tmp_path / "b")]
    if command_name == "unlearn":
        assert main([*command, "--output_dir", str(tmp_path / "ab")]) == 0
        command = ["unlearn", str(tmp_path / "ab"), "--name", "a"]
    # The count shows that the operations on the staging directory are covered.
    assert kills.kill_at_each_operation(command, tmp_path / "results") > 5


def test_lock_error_propagates_to_all_ranks(cases, tmp_path):
    with FileLock(tmp_path / ".lock"):
        outcomes = kills.run_command([*cases["memory"][0], "--output_dir", str(tmp_path)], 2)
    assert [(outcome.status, "Another command is writing" in outcome.stderr) for outcome in outcomes] == [
        (1, True)
    ] * 2
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("rank", [0, 1])
def test_disk_full_error_propagates_to_all_ranks(cases, tmp_path, rank):
    fault = kills.Fault("full disk", "operations", 0, rank, max_file_bytes=10_000)
    outcomes = kills.run_command([*cases["sequential"][0], "--output_dir", str(tmp_path)], 2, fault)
    assert [(outcome.status, "disk is full" in outcome.stderr) for outcome in outcomes] == [(1, True)] * 2
    assert not list(tmp_path.glob("checkpoints/task-1/*"))
