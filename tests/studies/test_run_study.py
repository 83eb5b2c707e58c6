import json
import os
import re
import socket
import subprocess
import sys
import weakref
from pathlib import Path
from statistics import fmean, stdev

import pytest
import tiny
from filelock import FileLock

from rf_prompt_cli import main
from rf_prompt_peft.studies import run as run_module
from rf_prompt_peft.training.learner import Learner

TWO_ROW_STUDY = "rows:\n  baseline: {method: sequential}\n  decayed: {method: sequential, weight_decay: 0.5}\n"


@pytest.fixture
def recorded_runs(monkeypatch):
    """The arguments of each call of `run_continual`, which is replaced so that nothing trains."""
    calls = []
    monkeypatch.setattr(run_module, "run_continual", lambda *arguments: calls.append(arguments))
    return calls


def test_partial_invocations_accumulate_and_reject_other_settings(
    run_study_command, write_study, read_table, tmp_path, monkeypatch
):
    file, output_dir = write_study(TWO_ROW_STUDY), tmp_path / "out"
    assert run_study_command(file, "--rows", "baseline", "--seeds", 1, 2)[0] == 0
    assert (read_table().n.tolist(), read_table().note.tolist()) == ([2, 0], ["", "not finished"])
    status, stdout, _ = run_study_command(file, "--rows", "decayed", "--seed", 3)
    assert (status, read_table().seeds.tolist()) == (0, ["1 2", "3"])
    eers = [
        json.loads((output_dir / f"baseline/seed-{seed}/results.json").read_text())["pooled_eer"] for seed in (1, 2)
    ]
    row = read_table().loc["baseline"]
    assert (row.pooled_eer_mean, row.pooled_eer_std) == pytest.approx((fmean(eers), stdev(eers)))

    monkeypatch.setattr(run_module, "run_continual", None)
    monkeypatch.setattr(run_module.Plan, "validate_cell", None)
    assert run_study_command(file, "--rows", "baseline", "--seeds", 2, 1)[:2] == (0, stdout)

    other_dataset = tiny.write_dataset(tmp_path / "other", sizes=(2, 2, 2))
    for options, difference in [
        (["--num_train_epochs", 2], "num_train_epochs was 1.0 and is 2.0"),
        (["--dataset", other_dataset], "dataset_digest was"),
    ]:
        status, _, stderr = run_study_command(file, "--rows", "decayed", "--seeds", 9, *options)
        assert status == 1 and "must share their dataset and budget" in stderr and difference in stderr
    write_study(TWO_ROW_STUDY.replace("0.5", "0.25"))
    assert "weight_decay was 0.5 and is 0.25" in run_study_command(file, "--seeds", 1)[2]
    assert (output_dir / "table.md").read_text() == stdout


def test_unlisted_train_run_joins_table(
    run_study_command, write_study, read_table, toy_dataset, low_frame_rate_backbone, training_options, tmp_path
):
    def train_custom_method(base_method, seed):
        (tmp_path / "mine.py").write_text(
            f"from rf_prompt_peft.methods import METHODS\nMine = METHODS[{base_method!r}]"
        )
        options = ["--dataset", toy_dataset, "--model_name_or_path", low_frame_rate_backbone, "--seed", seed]
        options += ["--method", f"{tmp_path}/mine.py:Mine", "--output_dir", tmp_path / f"out/mine/seed-{seed}"]
        assert main(["train", *map(str, options), *training_options]) == 0

    train_custom_method("sequential", seed=2026)
    file = write_study("rows: {head: {method: sequential}}")
    assert "learning_rate was 0.001 and is 0.01" in run_study_command(file, "--learning_rate", 0.01)[2]
    status, stdout, _ = run_study_command(file)
    assert (status, read_table().n.to_dict()) == (0, {"head": 1, "mine": 1})
    assert "what differs between them had no effect: head, mine." in stdout

    train_custom_method("lwf", seed=1)
    assert "Seeds 1 and 2026 of mine ran different methods" in run_study_command(file)[2]


def test_output_dir_of_another_study_is_rejected(run_study_command, recorded_runs, tmp_path):
    assert run_study_command("table_3")[0] == 0
    before = (tmp_path / "out/table.md").read_bytes()
    status, _, stderr = run_study_command("figure_9")
    assert (status, (tmp_path / "out/table.md").read_bytes()) == (1, before) and "holds the study 'table_3'" in stderr


def test_interrupted_study_resumes_and_holds_one_model_in_memory(
    run_study_command, write_study, read_table, monkeypatch
):
    models, learn = [], Learner.learn_task

    def learn_or_interrupt(learner, task, index, *args, **kwargs):
        assert all(model() in (None, learner.model) for model in models)
        models.append(weakref.ref(learner.model))
        if len(models) == 4:
            raise KeyboardInterrupt
        return learn(learner, task, index, *args, **kwargs)

    monkeypatch.setattr(Learner, "learn_task", learn_or_interrupt)
    file = write_study("rows: {prompts: {method: rf_prompt}}\nseeds: [1, 2]")
    assert run_study_command(file)[0] == 130
    assert read_table().seeds.tolist() == ["1"]
    models.clear()
    assert run_study_command(file)[0] == 0
    assert (read_table().seeds.tolist(), len(models)) == (["1 2"], 1)


def test_locked_run_is_skipped(run_study_command, write_study, recorded_runs, tmp_path):
    (tmp_path / "out/baseline").mkdir(parents=True)
    with FileLock(tmp_path / "out/baseline/.seed-2026.lock"):
        status, _, stderr = run_study_command(write_study(TWO_ROW_STUDY))
    assert (status, [args.weight_decay for _, args, _ in recorded_runs]) == (0, [0.5])
    assert "Another command is running baseline with seed 2026" in stderr


def test_option_precedence_is_command_line_config_study(run_study_command, write_study, recorded_runs, tmp_path):
    (tmp_path / "config.yaml").write_text("method: ewc\nseed: 7\nnum_fake_tokens: 2\nnum_real_tokens: 2\n")
    file = write_study(
        "options: {num_real_tokens: 1, num_fake_tokens: 1, num_layers: 2}\nrows: {a: {method: lwf}, b: }"
    )
    options = "--config", tmp_path / "config.yaml", "--num-real-tokens", 3, "--no_inherit_expert", "--final_layer_norm"
    assert run_study_command(file, *options)[0] == 0
    assert [(run.method, args.seed) for run, args, _ in recorded_runs] == [("lwf", 7), ("rf_prompt", 7)]
    for *_, prompts in recorded_runs:
        assert (prompts.num_layers, prompts.num_fake_tokens, prompts.num_real_tokens) == (2, 2, 3)
        assert (prompts.inherit_expert, prompts.final_layer_norm) == (False, True)


def test_column_option_selects_column(run_study_command, write_study, recorded_runs, tmp_path):
    file = write_study("rows: {'a/b': }\ncolumns: {one: {num_layers: 1}, two: {num_layers: 2}}")
    assert run_study_command(file, "--num_layers", 2)[0] == 0
    assert [args.output_dir for _, args, _ in recorded_runs] == [str(tmp_path / "out/a%2Fb/two/seed-2026")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["table_1", "--method", "ewc"], "rows of table_1 set method, so --method cannot apply to every run"),
        (["table_3", "--method", "ewc"], "rows of table_3 set method"),
        (["figure_9", "--num_real_tokens", 3], "rows of figure_9 set num_real_tokens"),
        (["table_1", "--rows", "ecw"], "table_1 has no row ecw. Choose from: sequential, ewc"),
        (["table_1", "--num_layers", 2], "table_1, row ka_prompt: "),
        (["table_2"], "table_2, row protocol_1: .*protocol"),
        (["table_3", "--seed", 1, "--seeds", 2], "Keep --seeds"),
        (["table_3", "--seeds", -1], "non-negative integers"),
        (["table_3", "--push_to_hub"], "All runs would push to one repository"),
        (["table_4"], "There is no study table_4. Pass a YAML file, or one of: .*table_1"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(run_study_command, recorded_runs, tmp_path, arguments, message):
    status, stdout, stderr = run_study_command(*arguments)
    assert (status, stdout, recorded_runs, (tmp_path / "out").exists()) == (1, "", [], False)
    assert re.search(message, stderr), stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("methd: ewc", "methd"),
        ("method: ecw", "'ecw'"),
        ("weight_decay: some", "weight_decay is 'some'"),
        ("weight_decay: {a: 1}", "weight_decay is {'a': 1}"),
        ("routing: hard", "soft, uniform"),
        ("num_layers: 9", "3 layers"),
        ("num_layers: yes", "num_layers is True"),
        ("method: 3", "'3'"),
    ],
)
def test_invalid_last_row_is_rejected_before_first_run(run_study_command, write_study, recorded_runs, row, message):
    file = write_study(f"rows:\n  good:\n  bad: {{{row}}}")
    status, _, stderr = run_study_command(file)
    assert (status, recorded_runs) == (1, [])
    assert f"{file}, row bad: " in stderr and message in stderr


@pytest.mark.slow
def test_two_processes_write_one_table(
    write_study, read_table, toy_dataset, low_frame_rate_backbone, training_options, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port
    command = Path(sys.executable).with_name("rf-prompt"), "study", write_study(TWO_ROW_STUDY)
    options = ["--dataset", toy_dataset, "--model_name_or_path", low_frame_rate_backbone]
    options += ["--output_dir", tmp_path / "out", "--num_threads", 1, *training_options]
    process = subprocess.run(
        [sys.executable, *map(str, [*launch, *command, *options])],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout == (tmp_path / "out/table.md").read_text()
    assert read_table().n.tolist() == [1, 1]
    assert json.loads((tmp_path / "out/decayed/seed-2026/run.json").read_text())["settings"]["processes"] == 2
    assert (tmp_path / "out/decayed/seed-2026/report.html").is_file()
