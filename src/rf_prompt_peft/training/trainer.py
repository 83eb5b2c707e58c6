"""The `Trainer` of one task."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import EvalPrediction, PrinterCallback, ProgressCallback, Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput, get_last_checkpoint, rotate_checkpoints

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.features.dataset import collate_batch
from rf_prompt_peft.features.scoring import broadcast_head_buffers, compute_logit_differences
from rf_prompt_peft.methods.base import Lesson, Method
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.training.arguments import ContinualArguments
from rf_prompt_peft.training.callbacks import BestStepCallback, DivergenceCallback, MethodCallback, TaskProgress
from rf_prompt_peft.training.checkpoints import stage_checkpoint


class TaskTrainer(Trainer):
    """Trains one task. Each task needs a new instance, because an earlier optimizer lacks the new expert.

    Args:
        lesson: The model, the task and the feature store.
        method: The continual-learning method whose loss and hooks are used.
        args: The training arguments. `Trainer` receives a copy, and never pushes to the Hub.
        **kwargs: Other arguments of `Trainer`, such as `callbacks`.

    Raises:
        InvalidArgumentError: The model's active adapter is not named "default".
    """

    args: ContinualArguments
    model: AdaptedModel

    def __init__(self, lesson: Lesson, method: Method, args: ContinualArguments, **kwargs: Any) -> None:
        if lesson.model.active_adapter != "default":
            raise InvalidArgumentError(
                f"The adapter is named '{lesson.model.active_adapter}', but checkpoints can be restored only for one "
                "named 'default'. Load it under that name."
            )
        self.method, self.features, self.loads_best_step = method, lesson.features, args.load_best_model_at_end
        self._clips = [*lesson.task.train, *lesson.task.dev]
        super().__init__(
            lesson.model,
            _copy_arguments_for_trainer(args),
            data_collator=collate_batch,
            train_dataset=self.features.create_dataset(lesson.task.train),
            eval_dataset=self.features.create_dataset(lesson.task.dev),
            compute_metrics=_compute_dev_metrics,
            **kwargs,
        )
        # The loss is a batch mean, which gradient accumulation still has to scale.
        self.model_accepts_loss_kwargs = False
        self.divergence = DivergenceCallback(lesson.index + 1, torch.zeros((), device=args.device))
        for callback in (self.divergence, MethodCallback(method), BestStepCallback(self.loads_best_step)):
            self.add_callback(callback)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        if self.features.progress:
            self.add_callback(TaskProgress(f"Task {lesson.index + 1}, {lesson.task.name}"))

    @property
    def selected_step(self) -> int | None:
        """The step whose weights the task ended with, or `None` if it took no step."""
        best_step = self.state.best_global_step if self.loads_best_step else None
        return best_step or self.state.global_step or None

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Train as `Trainer.train` does, and then restore the weights and the method's state of the best step."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(str(self.args.output_dir))
        state = TrainerState.load_from_json(f"{checkpoint}/{TRAINER_STATE_NAME}") if checkpoint else None
        # The saved `max_steps` is stale if the caller has extended the training.
        if state and state.global_step >= state.max_steps and state.global_step >= self._compute_max_steps():
            # Resumed from a final step that is inside an epoch, Trainer would take one more step.
            self.state, output = state, TrainOutput(state.global_step, 0.0, {})
            self._load_from_checkpoint(str(checkpoint))
        else:
            if self.features.load_onto_device(self._clips):
                # Workers would be started twice per epoch, and have nothing to read.
                self.args.dataloader_num_workers = 0
                self.args.dataloader_prefetch_factor = self.args.dataloader_multiprocessing_context = None
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        if self.loads_best_step and self.state.best_global_step:
            # The directory is derived from the step, because the saved path is stale if the run has moved.
            self._load_from_checkpoint(str(self._get_checkpoint_directory(self.state.best_global_step)))
            self.accelerator.wait_for_everyone()
        return output

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None and self.args.optim == "adam":
            self.optimizer = torch.optim.Adam(
                [parameter for parameter in self.model.parameters() if parameter.requires_grad],
                lr=self.args.learning_rate,
                betas=(self.args.adam_beta1, self.args.adam_beta2),
                eps=self.args.adam_epsilon,
                weight_decay=self.args.weight_decay,
                fused=True,
            )
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.lr_scheduler is None and self.args.lr_scheduler_type == "epoch_cosine":
            steps_per_epoch = self._count_steps_per_epoch()
            epoch_count = math.ceil(num_training_steps / steps_per_epoch)
            min_factor = (self.args.min_learning_rate or 0) / self.args.learning_rate
            warmup_steps = self.args.get_warmup_steps(num_training_steps)

            def get_factor(step: int) -> float:
                cosine = math.cos(math.pi * (step // steps_per_epoch) / epoch_count)
                return (min_factor + (1 - min_factor) * (1 + cosine) / 2) * min(1, (step + 1) / (warmup_steps + 1))

            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.create_optimizer(), get_factor)
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**inputs)
        loss = self.method.loss(self.model, inputs, outputs) if model.training else outputs.loss
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(model, self.features.prepare_batch(inputs), *args, **kwargs)
        self.divergence.total_loss += loss
        return loss

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(model, self.features.prepare_batch(inputs), *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        broadcast_head_buffers(self.model)
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            directory = Path(output_dir or str(self.args.output_dir))
            DetectorCheckpoint(directory).save(self.model, self.method.state_dict())

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """Save atomically. Trainer writes in place, and rotates by modification time while other ranks still write."""
        directory = self._get_checkpoint_directory(self.state.global_step)
        best_directory = self._get_checkpoint_directory(self.state.best_global_step)
        if best_directory == directory or best_directory.exists():
            self.state.best_model_checkpoint = str(best_directory)
        with stage_checkpoint(directory) as staging:
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(str(staging))
                self._save_rng_state(str(staging))
            if self.is_world_process_zero():
                self.save_model(str(staging))
                self.state.save_to_json(str(staging / TRAINER_STATE_NAME))
        if self.is_world_process_zero():
            rotate_checkpoints(str(directory.parent), self.args.save_total_limit, self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        """Trainer would unfreeze the earlier experts and omit the method's state."""
        checkpoint = DetectorCheckpoint(Path(resume_from_checkpoint))
        checkpoint.load_weights_into(self.model)
        self.method.load_state_dict(checkpoint.read_method_state())

    def _count_steps_per_epoch(self) -> int:
        return math.ceil(len(self.get_train_dataloader()) / self.args.gradient_accumulation_steps)

    def _compute_max_steps(self) -> int:
        epoch_based_steps = math.ceil(self.args.num_train_epochs * self._count_steps_per_epoch())
        return self.args.max_steps if self.args.max_steps > 0 else epoch_based_steps

    def _get_checkpoint_directory(self, step: int | None) -> Path:
        return Path(str(self.args.output_dir), f"checkpoint-{step}")


def _copy_arguments_for_trainer(args: ContinualArguments) -> ContinualArguments:
    """Return a copy without the features that this library implements itself."""
    args = copy.copy(args)
    # Trainer's push would upload checkpoints and local paths, to a repository that is public by default.
    args.push_to_hub = False
    # The model applies its own precision and is compiled per layer, and `TaskTrainer.train` restores the best step.
    args.bf16 = args.torch_compile = args.load_best_model_at_end = False
    # The collator's batches work with no other values.
    args.remove_unused_columns, args.label_names = False, ["labels"]
    # With a limit of 1, Trainer would remove the latest checkpoint before the task is saved.
    args.save_total_limit = 2 if args.save_total_limit == 1 else args.save_total_limit
    # Persistent workers draw one random number fewer per epoch, so a resumed run would differ.
    args.dataloader_persistent_workers = False
    return args


def _compute_dev_metrics(prediction: EvalPrediction) -> dict[str, float]:
    differences = compute_logit_differences(np.asarray(prediction.predictions))
    return {"eer": 100 * equal_error_rate(differences, prediction.label_ids)}
