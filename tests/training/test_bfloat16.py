"""Training of every method under bfloat16 autocast."""

import math

import pandas as pd
import pytest
import tiny
import torch
from run_files import read_results
from torch.nn import functional as F

from rf_prompt_cli import main
from rf_prompt_peft.calibration import compute_d_prime
from rf_prompt_peft.methods import METHODS

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each task's train split is one batch."""
    return tiny.write_dataset(tmp_path_factory.mktemp("dataset"), sizes=(6, 2, 2))


@pytest.fixture
def convolution_dtypes(monkeypatch):
    """Emulate bfloat16 convolutions, whose backward pass is very slow on a CPU without them, and record the dtypes.

    Like the hardware, the emulation rounds operands, outputs and gradients to bfloat16, and accumulates in float32.
    """
    conv2d, dtypes = F.conv2d, set()

    def emulate_conv2d(image, weight, bias, *arguments):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else image.dtype
        dtypes.add(dtype)
        with torch.autocast("cpu", enabled=False):
            return conv2d(*(tensor.to(dtype).float() for tensor in (image, weight, bias)), *arguments).to(dtype)

    monkeypatch.setattr(F, "conv2d", emulate_conv2d)
    return dtypes


@pytest.mark.parametrize("method", [name for name in METHODS if name != "memory" and not METHODS[name].learns_at_once])
def test_each_method_learns_in_bfloat16(dataset, tiny_backbone, tmp_path, monkeypatch, convolution_dtypes, method):
    # Without dropout, the loss on a single repeated batch changes only through the updates.
    monkeypatch.setattr(F, "dropout", lambda tensor, *_, **__: tensor)
    options = "--precision bfloat16 --num_train_epochs 4 --lr_scheduler_type constant --learning_rate 3e-4"
    options += " --eval_strategy no --save_strategy no --no_load_best_model_at_end --disable_tqdm"
    options += " --per_device_train_batch_size 6"
    options += f" --method {method} --num_layers {3 if method == 'ka_prompt' else 1}"
    assert main(tiny.build_train_command(dataset, tiny_backbone, tmp_path, *options.split())) == 0
    assert convolution_dtypes == {torch.bfloat16}
    first, second = ([epoch["loss"] for epoch in task["epochs"]] for task in read_results(tmp_path)["training"])
    # A difference, because some methods add an almost constant term. The cross-entropy at chance is 0.69.
    assert first[0] - first[-1] > 0.25 and all(map(math.isfinite, second))


def test_memory_learns_in_bfloat16(tiny_backbone, tmp_path):
    dataset = tiny.write_dataset(tmp_path / "dataset", tasks=1, sizes=(32, 8, 32))
    options = "--method", "memory", "--precision", "bfloat16", "--num_layers", 1
    assert main(tiny.build_train_command(dataset, tiny_backbone, tmp_path / "out", *options)) == 0
    table = pd.read_csv(tmp_path / "out/scores.csv")
    assert compute_d_prime(table.score.to_numpy(), table.label.to_numpy()) > 2
