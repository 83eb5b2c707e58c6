"""Training, learning and scoring on a GPU. Every test skips without one."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from peft import get_peft_model
from run_files import read_results

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.adapter.forward import encode_windows
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.audio import WINDOW_SAMPLES
from rf_prompt_peft.methods import METHODS
from rf_prompt_peft.training import TaskTrainer

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device"),
    pytest.mark.usefixtures("no_report"),
]

CASES = {name: ["--method", name] for name in METHODS} | {"spd": ["--real_loss", "distillation"]}


@pytest.fixture(autouse=True)
def _use_exact_convolutions():
    """By default, cuDNN rounds float32 convolutions to TF32 and may select nondeterministic algorithms."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def run_on_gpu(command):
    return main([argument for argument in command if argument != "--use_cpu"])


@pytest.fixture
def train(tiny_dataset, low_frame_rate_backbone):
    return lambda output_dir, *options: run_on_gpu(
        tiny.build_train_command(tiny_dataset, low_frame_rate_backbone, output_dir, *options)
    )


def read_scores(run):
    return pd.read_csv(run / "scores.csv").score.tolist()


def score_eval_clips(run, **options):
    detector = Detector.from_pretrained(run / "adapter", **options)
    return [result.score for result in detector.score(list(pd.read_csv(run / "scores.csv").path), first_window=True)]


@pytest.mark.parametrize("case", CASES)
def test_method_trains_in_bfloat16(case, train, tmp_path):
    assert train(tmp_path, *CASES[case], "--precision", "bfloat16") == 0
    assert np.isfinite(score_eval_clips(tmp_path, precision="bfloat16")).all()


@pytest.mark.parametrize("method", ["rf_prompt", "sequential", "memory"])
def test_adapter_from_gpu_gives_same_scores_on_cpu(method, train, tmp_path):
    assert train(tmp_path, "--method", method) == 0
    for device in ("cuda", "cpu"):
        scores = score_eval_clips(tmp_path, device=device, precision="float32")
        assert scores == pytest.approx(read_scores(tmp_path), rel=1e-2, abs=1e-2)


def test_cpu_detector_does_not_initialize_cuda(train, tiny_dataset, tmp_path):
    assert train(tmp_path, "--method", "memory") == 0
    program = (
        "import sys, torch; from rf_prompt_peft import Detector; "
        "Detector.from_pretrained(sys.argv[1], device='cpu').score(sys.argv[2], first_window=True); "
        "assert not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "adapter", tiny_dataset / "t1/eval-0.wav"], check=True)


@pytest.mark.parametrize("method", ["rf_prompt", "owm"])
def test_resumed_run_equals_uninterrupted_run(method, train, tmp_path, monkeypatch):
    def save_and_interrupt(trainer, *args):
        save_checkpoint(trainer, *args)
        raise KeyboardInterrupt

    save_checkpoint = TaskTrainer._save_checkpoint
    options = "--method", method, "--cache_dir", tmp_path / "cache"
    assert train(tmp_path / "uninterrupted", *options) == 0
    monkeypatch.setattr(TaskTrainer, "_save_checkpoint", save_and_interrupt)
    assert [train(tmp_path / "resumed", *options) for _ in range(5)] == [130] * 4 + [0]
    assert read_scores(tmp_path / "resumed") == pytest.approx(read_scores(tmp_path / "uninterrupted"), abs=1e-2)


def test_training_without_cache_uses_workers(train, tmp_path):
    assert train(tmp_path / "cached") == 0
    assert train(tmp_path / "uncached", "--cache_max_gb", 0, "--dataloader_num_workers", 2) == 0
    assert read_results(tmp_path / "uncached")["tasks"] == read_results(tmp_path / "cached")["tasks"]


def test_memory_learns_from_recordings_with_filter_banks(tmp_path):
    tiny.create_backbone("w2v-bert").save_pretrained(tmp_path / "backbone")
    options = *tiny.write_recordings(tmp_path), "--model_name_or_path", tmp_path / "backbone"
    options += "--augmentation_copies", 1, "--augmentations", "noise", "--per_device_eval_batch_size", 8
    assert run_on_gpu(tiny.build_learn_command("tone", tmp_path / "memory", *options)) == 0
    gpu_scores, cpu_scores = (
        [result.score for result in detector.score([Path(tmp_path, "real"), Path(tmp_path, "fake")])]
        for detector in (
            Detector.from_pretrained(tmp_path / "memory", device=device, precision="float32")
            for device in ("cuda", "cpu")
        )
    )
    assert gpu_scores == pytest.approx(cpu_scores, rel=1e-2, abs=1e-2)
    assert np.mean(gpu_scores[:12]) > 0 > np.mean(gpu_scores[12:])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_features_approximate_cpu_features(family):
    model = get_peft_model(tiny.create_backbone(family), RFPromptConfig(memory=True))
    windows = torch.randn(3, WINDOW_SAMPLES)
    expected = encode_windows(model.backbone, windows)
    speed_up(model.cuda(), "bfloat16")
    features = encode_windows(model.backbone, windows)
    for name, tensor in features.items():
        assert (tensor.cpu() - expected[name]).norm() < 0.05 * expected[name].norm()
    model(**features, labels=torch.tensor([0, 1, 1]).cuda()).loss.backward()
    assert model.bank.real.grad.isfinite().all() and model.bank.real.grad.any()


def test_first_task_step_does_not_synchronize():
    model = get_peft_model(tiny.create_backbone(), RFPromptConfig()).cuda()
    speed_up(model, "bfloat16")
    batch = encode_windows(model.backbone, torch.randn(2, WINDOW_SAMPLES)) | {"labels": torch.tensor([0, 1]).cuda()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(**batch).loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
