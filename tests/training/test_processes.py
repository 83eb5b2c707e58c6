import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from run_files import read_results, read_task_statistics, sum_weights

from rf_prompt_cli import main
from rf_prompt_peft import Detector

pytestmark = pytest.mark.slow

CONFIG = Path(__file__).parents[2] / "examples/accelerate_configs/cpu_processes.yaml"


def test_two_ranks_train_identical_weights(tiny_backbone, tmp_path):
    # 14 eval clips do not fill the batches of two processes evenly.
    dataset = tiny.write_dataset(tmp_path / "dataset", sizes=(10, 5, 7))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = "-m", "accelerate.commands.launch", "--config_file", CONFIG, "--main_process_port", str(port)
    options = "--per_device_eval_batch_size", 3, "--method", "rf_prompt_memory"
    train = tiny.build_train_command(dataset, tiny_backbone, tmp_path / "out", *options)
    process = subprocess.run(
        [sys.executable, *launch, Path(__file__).with_name("rank_program.py"), tmp_path, *train, "--num_threads", "1"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Pooled EER") == 1

    first, second = (torch.load(tmp_path / f"rank-{rank}.pt", weights_only=True) for rank in (0, 1))
    assert first["world_size"] == 2
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert (first["clip_count"], second["clip_count"]) == (7, 7)

    tasks = read_task_statistics(tmp_path / "out/adapter")
    assert (sum_weights(tasks), sum_weights(tasks, "dev")) == ([10, 10], [6, 4])

    table = pd.read_csv(tmp_path / "out/scores.csv")
    assert table.utt_id.tolist() == [f"t{task}-eval-{i}" for task in (1, 2) for i in range(7)]
    detector = Detector.from_pretrained(tmp_path / "out/adapter", precision="float32")
    assert len(detector.model.bank.experts) == 2
    scores = [result.score for result in detector.score(table.path.tolist(), first_window=True)]
    assert scores == pytest.approx(table.score.tolist(), abs=1e-3)


def test_two_ranks_teach_from_audio_column(tiny_backbone, tmp_path):
    options = *tiny.write_recordings(tmp_path), "--model_name_or_path", tiny_backbone, "--augmentation_copies", 1
    assert main(tiny.build_learn_command("new", tmp_path / "single", *options)) == 0
    (tmp_path / "temporary").mkdir()
    launch = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"
    process = subprocess.run(
        [sys.executable, *launch, Path(__file__).with_name("teach_program.py"), tiny_backbone],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "TMPDIR": str(tmp_path / "temporary")},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert not list((tmp_path / "temporary").rglob("*.wav"))
    assert read_results(tmp_path / "out")["audio"] == read_results(tmp_path / "single")["audio"]
    (actual,), (expected,) = (read_task_statistics(tmp_path / name) for name in ("out", "single"))
    assert actual.digest == expected.digest
    for label in (0, 1):
        for name in ("count", "mean", "scale"):
            values = (getattr(task.train[label], name) for task in (actual, expected))
            torch.testing.assert_close(*values, atol=1e-4, rtol=1e-4)
