"""Measure how time and memory scale with the dataset and the expert bank. Run it on an otherwise idle machine."""

import statistics
import tempfile
from pathlib import Path

import torch
from harness import (
    DEVICE,
    describe_machine,
    get_backbone_path,
    measure_seconds,
    run_in_new_process,
    run_training,
    write_task,
)
from peft import get_peft_model

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.utils.hardware import disable_heap_trimming

BATCH_SIZE = 4


def measure_step_seconds(backbone: str) -> dict[str, float]:
    """Time a training step from cached features, alternating between banks of 1 and 32 experts."""
    disable_heap_trimming()
    model = get_peft_model(load_backbone(backbone), RFPromptConfig(), adapter_name="1")
    model.add_adapter("32", RFPromptConfig(num_experts=32))
    speed_up(model.to(DEVICE))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    states = torch.randn(BATCH_SIZE, 201, model.config.hidden_size, device=DEVICE)
    labels = torch.arange(BATCH_SIZE, device=DEVICE) % 2

    def run_step() -> None:
        model(frozen_states=states, query=states[:, 0], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times: dict[str, list[float]] = {"1": [], "32": []}
    for name in list(times) * 6:
        model.set_adapter(name)
        times[name].append(measure_seconds(run_step))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main() -> None:
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        backbone = get_backbone_path("base", directory)
        options = "--num_layers", 1, "--num_train_epochs", 1, "--per_device_train_batch_size", 8
        for clip_count in (48, 480):
            dataset = write_task(directory / f"dataset-{clip_count}", clip_count)
            run_directory = directory / f"run-{clip_count}"
            (seconds,), peak_memory = run_in_new_process(run_training, dataset, backbone, run_directory, *options)
            speed = f"{1000 * seconds / clip_count:.0f} ms per pair of train and dev clips"
            print(f"{2 * clip_count} clips: peak memory {peak_memory:.2f} GB, {speed}", flush=True)
        step_seconds, _ = run_in_new_process(measure_step_seconds, get_backbone_path("xls-r", directory))
        for expert_count, seconds in step_seconds.items():
            print(f"{expert_count} experts: {seconds:.3f} s per step")


if __name__ == "__main__":
    main()
