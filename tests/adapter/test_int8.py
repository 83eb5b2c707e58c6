"""Dynamic int8 quantization: the layer, and models and commands that use it."""

import copy
import shutil

import pandas as pd
import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import get_peft_model
from run_files import read_files, read_results
from torch.testing import assert_close

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_frozen
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.backbone.kernels.int8 import Int8Linear, quantize_weight
from rf_prompt_peft.calibration import compute_d_prime
from rf_prompt_peft.utils.hardware import supports_int8

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="int8 requires an x86 CPU with AVX2")
MEMORY_SETTINGS = {"memory": True, "prompts": "none", "head": "none"}


@pytest.fixture(autouse=True)
def set_random_seed():
    torch.manual_seed(0)


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("column_count", [63, 1024])
def test_extreme_operands_do_not_saturate(column_count):
    """Frames of +1 and -1 quantize exactly, to 255 and 0, so only saturation could change the product."""
    weight = torch.cat([torch.ones(8, column_count), -torch.ones(8, column_count), torch.randn(32, column_count)])
    signs = torch.randn(1, 20, column_count).sign()
    inputs = torch.cat([signs, -signs], dim=1)
    quantized, scales = quantize_weight(weight)
    assert_close(Int8Linear(weight, None)(inputs), inputs @ (quantized * scales[:, None]).T, atol=1e-3, rtol=1e-4)


def test_outlier_channel_and_outlier_frame_do_not_degrade_other_values():
    weight, bias, inputs = torch.randn(48, 64), torch.randn(48), torch.randn(2, 200, 64)
    inputs[:, :, 3] += 1000
    inputs[:, 0] *= 1.1
    actual, expected = Int8Linear(weight, bias)(inputs), F.linear(inputs, weight, bias)
    assert (actual - expected)[:, 1:].std() < 0.03 * expected[:, 1:].std(dim=1).mean()


def test_constant_frames_and_zero_weights_give_exact_outputs():
    weight, bias, inputs = torch.randn(4, 8), torch.randn(4), torch.ones(1, 4, 8)
    weight[0] = 0
    assert_close(Int8Linear(weight, bias)(inputs), F.linear(inputs, weight, bias))


def test_nan_input_propagates_to_its_own_clip_only():
    inputs = torch.randn(2, 4, 8)
    inputs[0, 1, 2] = torch.nan
    outputs = Int8Linear(torch.randn(4, 8), None)(inputs)
    assert outputs[0].isnan().all() and outputs[1].isfinite().all()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_memory_features_are_close_to_float32_and_independent_of_batch(family):
    model = get_peft_model(tiny.create_backbone(family), RFPromptConfig(**MEMORY_SETTINGS)).eval()
    inputs = tiny.create_inputs(family)
    expected = encode_frozen(model.backbone, inputs)[0]["statistics"]
    speed_up(model, "int8")
    actual = encode_frozen(model.backbone, inputs)[0]["statistics"]
    assert 1e-4 < compute_relative_error(actual, expected) < 0.03
    inputs[1:] = 100 * torch.randn_like(inputs[1:])
    assert encode_frozen(model.backbone, inputs)[0]["statistics"][0].equal(actual[0])


@pytest.mark.parametrize("family", ["wav2vec2", "xls-r", "wavlm", "w2v-bert"])
def test_prompt_gradient_is_close_to_float32(family):
    model = get_peft_model(tiny.create_backbone(family), RFPromptConfig()).eval()
    quantized_model = copy.deepcopy(model)
    speed_up(quantized_model, "int8")

    def compute_gradient(model):
        frames = model(tiny.create_inputs(family), output_hidden_states=True).hidden_states[-1]
        return torch.autograd.grad(1e-6 * frames[..., 0].sum(), model.bank.real)[0]

    assert compute_relative_error(compute_gradient(quantized_model), compute_gradient(model)) < 0.1


@pytest.mark.parametrize(
    ("hidden_size", "settings", "expected"),
    [(512, MEMORY_SETTINGS, torch.int8), (32, MEMORY_SETTINGS, torch.float32), (512, {}, torch.float32)],
)
def test_auto_selects_int8_for_wide_memory(monkeypatch, hidden_size, settings, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    backbone = tiny.create_backbone(hidden_size=hidden_size, num_hidden_layers=1)
    speed_up(model := get_peft_model(backbone, RFPromptConfig(**settings)))
    assert model.layer.precision == expected


@pytest.mark.usefixtures("no_report")
def test_auto_resumes_and_repeats_float32_memory_run(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    monkeypatch.setattr("rf_prompt_peft.adapter.speed._MIN_INT8_HIDDEN_SIZE", 0)
    tiny.create_backbone(num_hidden_layers=1).save_pretrained(tmp_path / "base")
    dataset, output_directory = tiny.write_dataset(tmp_path / "dataset", tasks=2), tmp_path / "out"
    command = tiny.build_train_command(dataset, tmp_path / "base", output_directory, "--method", "memory")
    assert main([*command, "--precision", "float32"]) == 0
    expected = read_files(output_directory / "adapter")

    (output_directory / "results.json").unlink()
    for name in ("adapter", "task-2"):
        shutil.rmtree(output_directory / name)
    assert main([*command, "--precision", "auto"]) == 0
    assert read_files(output_directory / "adapter") == expected

    shutil.rmtree(tmp_path / "base")
    assert main([*command, "--precision", "auto"]) == 0


@pytest.mark.usefixtures("no_report")
def test_memory_trains_and_scores_in_int8_by_default(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    tiny.create_backbone(hidden_size=512, num_hidden_layers=1, initializer_range=0.04).save_pretrained(
        tmp_path / "base"
    )
    dataset = tiny.write_dataset(tmp_path / "dataset", tasks=1, sizes=(32, 8, 16))
    options = "--method", "memory", "--precision", "auto"
    assert main(tiny.build_train_command(dataset, tmp_path / "base", tmp_path / "out", *options)) == 0
    assert read_results(tmp_path / "out")["settings"]["precision"] == "int8"
    table = pd.read_csv(tmp_path / "out/scores.csv")
    assert compute_d_prime(table.score.to_numpy(), table.label.to_numpy()) > 2

    def score_files(**options):
        detector = Detector.from_pretrained(tmp_path / "out/adapter", device="cpu", **options)
        results = detector.score(sorted(dataset.glob("t1/eval-[0-3].wav")), first_window=True)
        return torch.tensor([result.score for result in results])

    scores = score_files(batch_size=4)
    assert_close(score_files(batch_size=1), scores)
    assert 1e-4 < compute_relative_error(scores, score_files(precision="float32")) < 0.05
