"""The `Trainer` callbacks of `TaskTrainer`."""

from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rf_prompt_peft.errors import DivergenceError
from rf_prompt_peft.methods.base import Method
from rf_prompt_peft.utils.distributed import synchronize_errors


@dataclass
class MethodCallback(TrainerCallback):
    """Calls a method's hooks before and after each optimizer step."""

    method: Method

    def on_pre_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        self.method.after_backward(kwargs["model"])

    def on_optimizer_step(self, *_: Any, **kwargs: Any) -> None:
        self.method.after_step(kwargs["model"])


@dataclass
class BestStepCallback(TrainerCallback):
    """Ranks the evaluations by metric, then dev loss, then step. It reads the log, which a resumed run restores."""

    saves_best_step: bool

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        name = f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
        if entries := [entry for entry in state.log_history if name in entry and entry["step"] > 0]:
            sign = -1 if args.greater_is_better else 1
            best = min(entries, key=lambda entry: (sign * entry[name], entry["eval_loss"]))
            is_best = best["step"] == state.global_step
            # Trainer next compares the metric with `best_metric`. With `None`, it records this step even on a tie.
            state.best_metric = None if is_best else best[name]
            # With evaluations between the saves, the best weights would otherwise be lost.
            control.should_save |= is_best and self.saves_best_step


@dataclass
class DivergenceCallback(TrainerCallback):
    """Raises `DivergenceError` before non-finite weights are evaluated or saved.

    It checks only then and at the end of each epoch, because a check synchronizes with the GPU.
    """

    task_number: int
    # The sum of all losses, which stays non-finite once one of them is.
    total_loss: torch.Tensor

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self.on_epoch_end(args, state, control, **kwargs)

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        trainable = [parameter for parameter in kwargs["model"].parameters() if parameter.requires_grad]
        tensors = [self.total_loss, *trainable, *kwargs["model"].layer.rf_prompt_head.buffers()]
        with synchronize_errors():
            if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
                raise DivergenceError(
                    f"Training has diverged: by step {state.global_step} of task {self.task_number}, the loss or the "
                    "weights were not finite. Earlier checkpoints and tasks are kept. "
                    "Try a lower `learning_rate`, in another `output_dir`."
                )


class TaskProgress(TrainerCallback):
    """Shows a bar of a task's steps with the latest metrics, and a transient bar of each evaluation."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.step_bar = self.eval_bar = tqdm(disable=True)
        self.metrics: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.step_bar = tqdm(desc=self.description, total=state.max_steps, initial=state.global_step, unit="step")

    def on_step_end(self, *_: Any, **kwargs: Any) -> None:
        self.step_bar.update()

    def on_log(self, *_: Any, **kwargs: Any) -> None:
        labels = {"loss": "loss", "eval_eer": "dev EER"}
        self.metrics |= {labels[key]: f"{value:.3g}" for key, value in kwargs["logs"].items() if key in labels}
        self.step_bar.set_postfix(self.metrics)

    def on_train_end(self, *_: Any, **kwargs: Any) -> None:
        self.step_bar.close()

    def on_prediction_step(self, *_: Any, **kwargs: Any) -> None:
        # A closed bar is disabled.
        if self.eval_bar.disable:
            self.eval_bar = tqdm(desc="Scoring", total=len(kwargs["eval_dataloader"]), leave=False, unit="batch")
        self.eval_bar.update()
        if self.eval_bar.n == self.eval_bar.total:
            self.eval_bar.close()
