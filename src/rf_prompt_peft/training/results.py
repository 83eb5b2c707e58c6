"""The content of a run's `run.json` and `results.json`, and its text tables."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import Any

import torch
from tabulate import tabulate

from rf_prompt_peft import __version__
from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.adapter.speed import benefits_from_int8
from rf_prompt_peft.backbone.loading import load_backbone_config, resolve_model_name
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.data import Task
from rf_prompt_peft.methods import create_method, get_method_settings
from rf_prompt_peft.methods.registry import create_adapter_config
from rf_prompt_peft.metrics.continual import average_eer, average_forgetting, compute_eer_matrix, get_lower_triangle
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.runs.settings import DATASET_PARTS_KEY, get_dataset_settings
from rf_prompt_peft.training.arguments import ContinualArguments, RunArguments
from rf_prompt_peft.training.trainer import TaskTrainer
from rf_prompt_peft.utils.hardware import choose_precision
from rf_prompt_peft.utils.text import escape_control_characters

# The training arguments that determine the results. The others may change when a run is resumed.
_HYPERPARAMETERS = """
    seed data_seed num_train_epochs max_steps per_device_train_batch_size gradient_accumulation_steps
    train_sampling_strategy learning_rate min_learning_rate lr_scheduler_type lr_scheduler_kwargs
    warmup_steps optim optim_args adam_beta1 adam_beta2 adam_epsilon weight_decay max_grad_norm eval_strategy
    eval_steps eval_delay load_best_model_at_end metric_for_best_model greater_is_better tf32
""".split()  # noqa: SIM905
_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets", "soundfile", "soxr")
_LOG_KEYS = ("epoch", "loss", "learning_rate", "eval_eer", "eval_loss")


def get_run_settings(
    run: RunArguments,
    prompts: PromptSettings,
    args: ContinualArguments,
    tasks: Sequence[Task],
    digests: dict,
    base: DetectorCheckpoint | None = None,
) -> dict[str, Any]:
    """Return all settings that determine a run's results. `digests` maps each audio path to its digest."""
    return get_option_settings(run, prompts, args, base) | get_dataset_settings(tasks, digests)


def get_option_settings(
    run: RunArguments, prompts: PromptSettings, args: ContinualArguments, base: DetectorCheckpoint | None = None
) -> dict[str, Any]:
    """Return the settings that are known without reading any audio. `base` is the detector that the run extends."""
    values = args.to_dict()
    return {
        **get_method_settings(run.method),
        "model_name_or_path": resolve_model_name(run.model_name_or_path),
        "unique_fakes": run.unique_fakes,
        "all_windows": run.all_windows or None,
        "augmentation": run.get_augmentation(args.seed).describe_settings(),
        **asdict(prompts),
        **{name: values[name] for name in _HYPERPARAMETERS},
        "precision": str(_resolve_precision(run, prompts, args, base)).removeprefix("torch."),
        "processes": args.world_size,
    }


def _resolve_precision(
    run: RunArguments, prompts: PromptSettings, args: ContinualArguments, base: DetectorCheckpoint | None
) -> torch.dtype:
    """Return the run's dtype, without loading the backbone's weights. 'auto' never moves a started run to int8."""
    allows_int8 = False
    if args.precision == "auto" and create_adapter_config(create_method(run.method), prompts).head == "none":
        directory, backbone = RunDirectory(str(args.output_dir)), run.model_name_or_path
        if directory.has_outputs() and (saved := directory.read_settings()):
            # The run may predate int8 and, if it is finished, its backbone may be unavailable.
            allows_int8 = saved.get("precision") == "int8"
        else:
            location, revision = base.locate_backbone(backbone) if base else (backbone, None)
            allows_int8 = benefits_from_int8(load_backbone_config(location, revision=revision))
    return choose_precision(args.precision, args.device, allows_int8)


def get_provenance(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings and library versions that `results.json` records."""
    versions = {"python": python_version(), "rf-prompt-peft": __version__}
    return {
        "settings": {name: value for name, value in settings.items() if name != DATASET_PARTS_KEY},
        "versions": versions | {name: version(name) for name in _LIBRARIES},
    }


def get_learning_curve(task_name: str, trainer: TaskTrainer) -> dict[str, Any]:
    """Return a task's logged metrics, merged by step, and the epoch whose weights it ended with."""
    by_step: dict[int, dict[str, Any]] = {}
    for entry in trainer.state.log_history:
        metrics = {key.replace("eval_", "dev_"): entry[key] for key in _LOG_KEYS if key in entry}
        by_step.setdefault(int(entry["step"]), {}).update(metrics)
    best_epoch = by_step[trainer.selected_step]["epoch"] if trainer.selected_step else None
    return {"task": task_name, "best_epoch": best_epoch, "epochs": list(by_step.values())}


def summarize_run(names: Sequence[str], finished: Sequence[dict[str, Any]], is_joint: bool = False) -> dict[str, Any]:
    """Return the continual metrics, in percent, from the results of the finished tasks."""
    full_matrix = compute_eer_matrix([task["eval"]["by_task"] for task in finished], names)
    matrix = full_matrix if is_joint else get_lower_triangle(full_matrix)
    return {
        "tasks": list(names),
        "eer_matrix": matrix,
        "full_eer_matrix": full_matrix,
        "average_eer": average_eer(matrix),
        "pooled_eer": finished[-1]["eval"]["eer"],
        "average_forgetting": average_forgetting(matrix),
        "eval": finished[-1]["eval"],
        "training": [{key: task[key] for key in ("task", "best_epoch", "epochs")} for task in finished],
    }


def format_matrix(results: dict[str, Any]) -> str:
    """Return the EER matrix as a table, with the EERs on tasks that are not yet learned in parentheses."""
    rows = []
    for index, (task, eers) in enumerate(zip(results["training"], results["full_eer_matrix"], strict=True)):
        learned_count = len(results["eer_matrix"][index])
        cells = (f"{eer:.2f}" if column < learned_count else f"({eer:.2f})" for column, eer in enumerate(eers))
        rows.append([f"{index + 1} {escape_control_characters(task['task'])}", *cells])
    headers = ["EER % after task", *(f"on {index + 1}" for index in range(len(results["tasks"])))]
    return tabulate(rows, headers, "plain", disable_numparse=True, stralign="right", colalign=["left"])


def format_results(results: dict[str, Any]) -> str:
    """Return the EER matrix and the summary metrics of `run_continual`."""
    rows = [("Average EER", results["average_eer"], "%"), ("Pooled EER", results["pooled_eer"], "%")]
    if results["average_forgetting"] is not None:
        rows.append(("Forgetting", results["average_forgetting"], "points"))
    return f"{format_matrix(results)}\n\n{tabulate(rows, tablefmt='plain', floatfmt='.2f')}"
