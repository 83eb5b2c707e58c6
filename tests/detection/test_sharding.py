import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from detection.signals import ToneScorer
from speech import create_labeled_speech, write_speech_clip

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.audio import Recording
from rf_prompt_peft.detection.sharding import Shard
from rf_prompt_peft.errors import InvalidArgumentError

CONFIG = Path(__file__).parents[2] / "examples/accelerate_configs/cpu_processes.yaml"


def create_recordings(count):
    return [Recording(f"{i}\udcff", create_labeled_speech(i % 2, i, 0.1 + i), 16_000) for i in range(count)]


def run_ranks(recordings_by_rank):
    """Return the gathered results, and the number of windows that each rank scored."""
    store, scorers = torch.distributed.HashStore(), [ToneScorer() for _ in recordings_by_rank]
    shards = [Shard(store, rank, len(scorers)) for rank in range(len(scorers))]
    for shard in shards[1:]:
        shard.send_results(recordings_by_rank[shard.rank], Detector(scorers[shard.rank], batch_size=1).stream)
    results = list(shards[0].gather_results(recordings_by_rank[0], Detector(scorers[0], batch_size=1).stream))
    return results, [scorer.window_count for scorer in scorers]


@pytest.mark.parametrize(("recording_count", "window_counts"), [(2, [0, 1, 0]), (7, [3, 2, 3])])
def test_gathered_results_equal_single_process(recording_count, window_counts):
    recordings = create_recordings(recording_count)
    assert run_ranks([recordings] * 3) == (Detector(ToneScorer(), batch_size=1).score(recordings), window_counts)


@pytest.mark.parametrize("indices", [[0], [0, 1, 2, 3], [1, 0, 2]])
def test_different_listings_raise(indices):
    recordings = create_recordings(4)
    with pytest.raises(InvalidArgumentError, match="Ranks 0 and 1 listed different recordings"):
        run_ranks([recordings[:3], [recordings[index] for index in indices]])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_launched_command_writes_one_ordered_file(run, tmp_path, monkeypatch, launcher):
    monkeypatch.chdir(tmp_path)
    for index in range(7):
        write_speech_clip(f"{index}.wav", index % 2, index, seconds=1 + index)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launch = {
        "torchrun": ["torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"],
        "accelerate": ["accelerate.commands.launch", "--config_file", CONFIG, "--main_process_port", port],
    }[launcher]
    score = ["score", str(run / "adapter"), ".", "--precision", "float32", "--device", "cpu", "--json"]
    command = [sys.executable, "-m", *launch, "-m", "rf_prompt_cli", *score, "--output", "sharded.json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert main([*score, "--output", "single.json"]) == 0
    actual, expected = (json.loads(Path(name).read_text()) for name in ("sharded.json", "single.json"))
    assert json.loads(process.stdout) == actual
    assert [row["path"] for row in actual] == [f"{index}.wav" for index in range(7)]
    assert [row["score"] for row in actual] == pytest.approx([row["score"] for row in expected], abs=1e-4)
