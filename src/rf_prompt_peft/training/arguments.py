"""The argument classes of a run. Their fields are also the command-line options."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from rf_prompt_peft.audio.augmentation import DEFAULT_TRANSFORMS, Augmentation
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.features.cache import DEFAULT_MAX_GB
from rf_prompt_peft.utils.devices import ACCELERATOR_BATCH_SIZE
from rf_prompt_peft.utils.fields import option, switch
from rf_prompt_peft.utils.hardware import Precision

_UNSUPPORTED_OPTIONS = {
    ("batch_eval_metrics", "prediction_loss_only"): "The EER needs all dev scores at once.",
    ("dataloader_drop_last",): "It would exclude dev clips from the selection of the best epoch.",
    ("neftune_noise_alpha",): "A speech encoder has no token embeddings.",
    ("fp16", "fp16_full_eval", "bf16_full_eval"): "Use `precision`.",
    ("label_smoothing_factor",): "The model computes its own loss.",
    ("torch_compile_backend", "torch_compile_mode"): "Use `torch_compile` alone.",
    ("fsdp", "deepspeed"): "Only the adapter is trained, so there is little to shard.",
    ("auto_find_batch_size",): "It would change the run without a record. Use `per_device_train_batch_size`.",
    ("ignore_data_skip",): "A resumed run would differ from an uninterrupted one.",
    ("hub_revision",): "Each task is pushed to the main branch, and tagged task-N.",
    ("resume_from_checkpoint",): "Repeat the same command to resume a run.",
}


# The memory learns in one forward pass, and no slower method has measured clearly better.
DEFAULT_METHOD, DEFAULT_BACKBONE = "memory", "facebook/w2v-bert-2.0"
_MAX_COPIES = 100


@dataclass(kw_only=True)
class AugmentationArguments:
    """The degraded copies of the training windows."""

    augmentation_copies: int = option(0, "Seeded degraded copies of each training window.")
    augmentation_weight: float = option(0.25, "The weight of a window's copies together, relative to the window's.")
    augmentations: list[str] | None = option(
        None, f"The transforms: rawboost, file.py:function, or any of the default {', '.join(DEFAULT_TRANSFORMS)}."
    )

    def get_augmentation(self, seed: int) -> Augmentation:
        """Return the validated augmentation with this `seed`."""
        copies, weight = self.augmentation_copies, self.augmentation_weight
        if not 0 <= copies <= _MAX_COPIES:
            raise InvalidArgumentError(f"`augmentation_copies` is {copies}; it must be from 0 to {_MAX_COPIES}.")
        if not 0 < weight < math.inf:
            raise InvalidArgumentError(f"`augmentation_weight` is {weight}; it must be above 0.")
        if self.augmentations and not copies:
            raise InvalidArgumentError(
                "`augmentations` has no effect, because `augmentation_copies` is 0. Raise that."
            )
        transforms = self.augmentations or DEFAULT_TRANSFORMS
        if not (isinstance(transforms, list | tuple) and all(isinstance(name, str) for name in transforms)):
            raise InvalidArgumentError(f"`augmentations` is {transforms!r}; it must be a list of names.")
        augmentation = Augmentation(copies, weight / (copies or 1), tuple(transforms), seed)
        augmentation.describe_settings()
        return augmentation


@dataclass
class RunArguments(AugmentationArguments):
    """The dataset, backbone and method of `run_continual`. Each field is an option of `rf-prompt train`."""

    dataset: Any = option(None, "A dataset's path or Hub id (docs/datasets.md). In Python, also a DatasetDict.")
    protocol: str | None = option(None, "The dataset's protocol: rami, or protocol_1 to protocol_4.")
    data_root: str | None = option(None, "The base directory of the dataset's relative audio paths.")
    unique_fakes: int | None = option(None, "Keep N distinct training fakes per task, and repeat them (Table 10).")
    model_name_or_path: str = option("facebook/wav2vec2-xls-r-300m", "The backbone: HUB_ID[@REVISION] or a directory.")
    method: str = option("rf_prompt", "The continual-learning method: one of docs/methods.md, or file.py:ClassName.")
    all_windows: bool = option(False, "Train on every speech window of a clip, not on the paper's first window.")


@dataclass
class TeachArguments(AugmentationArguments):
    """The new task of `teach`, and the detector that learns it. Each field is an option of `rf-prompt learn`."""

    real: Any = option("", "A directory of real recordings. In Python, also a list of paths or an audio column.")
    fake: Any = option("", "The same, of the new generator's recordings.")
    name: str = option("", "The name of the new task.")
    detector: str | None = option(None, "An adapter directory or a Hub id. Without one, a new detector is created.")
    revision: str | None = option(None, "The revision of a Hub detector, such as task-2.")
    model_name_or_path: str | None = option(
        None,
        f"A new detector's backbone (default: {DEFAULT_BACKBONE}), or the new location of DETECTOR's: "
        "HUB_ID[@REVISION] or a directory.",
    )
    method: str | None = option(None, f"A new detector's continual-learning method. Default: {DEFAULT_METHOD}.")
    check: str | None = option(None, "A dataset on whose eval splits to report the error rates before and after.")
    protocol: str | None = option(None, "That dataset's protocol.")
    data_root: str | None = option(None, "The base directory of that dataset's relative audio paths.")
    allow_contradiction: bool = option(
        False, "Learn a task even if the detector ranks its fakes above its real audio."
    )
    # An overridden field keeps its index in the base class, so it would become the first positional argument.
    _: KW_ONLY
    augmentation_copies: int = option(1, "Seeded degraded copies of each training window.")


@dataclass
class ContinualArguments(TrainingArguments):
    """`TrainingArguments` for each task, with the paper's hyperparameters (Table 7) as the defaults.

    `push_to_hub`, `bf16` and `torch_compile` are implemented by this library, and `Trainer` never receives them.

    Raises:
        InvalidArgumentError: A value is out of range or unsupported, or the processes do not match the devices.
    """

    output_dir: str | None = option(None, "The directory to write.")
    push_to_hub: bool = option(False, "Publish the detector after each task, tagged task-1, task-2 and so on.")
    hub_model_id: str | None = option(None, "The repository. Default: the name of the output directory.")
    hub_private_repo: bool | None = switch("Pass false to make the repository public. Default: private.")
    hub_license: str | None = option(None, "The card's license, such as mit. Default: the repository's, or unknown.")

    num_train_epochs: float = option(50, "Epochs per task.")
    per_device_train_batch_size: int = option(32, "Clips per step in each process.")
    per_device_eval_batch_size: int = option(-1, "Clips per batch outside the steps. Default: 64 on a GPU, else 8.")
    learning_rate: float = option(1e-4, "The learning rate in each task's first epoch.")
    min_learning_rate: float | None = option(None, "The cosine's final value. Default: min(1e-6, learning_rate).")
    lr_scheduler_type: str = option("epoch_cosine", "A cosine that steps once per epoch, or any of transformers'.")
    optim: str = option("adam", "Adam with coupled weight decay, or any of transformers' optimizers.")
    weight_decay: float = option(5e-4, "With 'adam', it applies to every trainable parameter.")
    max_grad_norm: float = option(0.0, "Clip gradients to this norm; 0 disables clipping.")
    seed: int = option(2026, "Task t, counted from 0, uses seed + t.")

    precision: Precision = option(
        "auto", "The dtype of matrix products. 'auto' is the fastest that keeps the accuracy."
    )
    activation_checkpointing: bool | None = switch("Recompute activations. Default: if memory is insufficient.")
    num_threads: int | None = option(None, "CPU threads per process. Default: the cores divided by the processes.")
    cache_dir: str | None = option(None, "The cache of frozen features. `rf-prompt cache` shows the default.")
    cache_max_gb: float = option(DEFAULT_MAX_GB, "The maximum size of the cache; 0 disables it.")
    dataloader_num_workers: int = option(-1, "Data loader processes. Default: 4 with a GPU, otherwise 0.")

    eval_strategy: str = option("epoch", "When to evaluate on the task's dev split.")
    save_strategy: str = option("epoch", "When to save a checkpoint.")
    logging_strategy: str = option("epoch", "When to log the loss.")
    save_total_limit: int | None = option(2, "Checkpoints kept during a task: the best and the latest.")
    load_best_model_at_end: bool = option(True, "End each task with its best checkpoint, not its last.")
    metric_for_best_model: str | None = option("eer", "Ties are broken by the dev loss, then by the earlier epoch.")
    greater_is_better: bool | None = option(False, "Whether a higher metric_for_best_model is better.")
    logging_nan_inf_filter: bool = option(False, "Hide non-finite losses. It synchronizes with the GPU at each step.")
    disable_tqdm: bool | None = switch("Disable progress bars.")
    ddp_find_unused_parameters: bool | None = option(False, "Every trainable parameter is used in each step.")
    ddp_broadcast_buffers: bool | None = option(False, "BatchNorm statistics are broadcast before each evaluation.")

    def __post_init__(self) -> None:
        # Without `use_cpu`, several CPU processes would not form a process group.
        self.use_cpu = self.use_cpu or not torch.cuda.is_available()
        if self.per_device_eval_batch_size == -1:
            self.per_device_eval_batch_size = 8 if self.use_cpu else ACCELERATOR_BATCH_SIZE
        self.validate()
        if self.min_learning_rate is None:
            self.min_learning_rate = min(1e-6, self.learning_rate)
        self.precision = "bfloat16" if self.bf16 and self.precision == "auto" else self.precision
        self.dataloader_pin_memory = self.dataloader_pin_memory and not self.use_cpu
        if self.dataloader_num_workers < 0:
            self.dataloader_num_workers = 0 if self.use_cpu else 4
        if self.accelerator_config is None:
            self.accelerator_config = {"non_blocking": self.dataloader_pin_memory}
        self._initialize_base_class()
        if self.n_gpu > 1:
            raise InvalidArgumentError("Each GPU needs a process. Use `accelerate launch`, or CUDA_VISIBLE_DEVICES=0.")
        if int(os.environ.get("WORLD_SIZE", 1)) != self.world_size:
            raise InvalidArgumentError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the process group has size {self.world_size}. "
                "Start the processes with `accelerate launch` or `torchrun`."
            )

    @property
    def shows_progress(self) -> bool:
        """Whether this process displays progress bars."""
        return self.process_index == 0 and not self.disable_tqdm

    def validate(self) -> None:
        """Raise `InvalidArgumentError` for a value that is out of range or unsupported."""
        positive = ("num_train_epochs", "per_device_train_batch_size", "per_device_eval_batch_size", "learning_rate")
        for name in (*positive, "gradient_accumulation_steps", "num_threads"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InvalidArgumentError(f"`{name}` is {value}; it must be above 0.")
        for name in ("cache_max_gb", "weight_decay", "min_learning_rate", "seed"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise InvalidArgumentError(f"`{name}` is {value}; it must be at least 0.")
        for names, remedy in _UNSUPPORTED_OPTIONS.items():
            for name in names:
                if getattr(self, name):
                    raise InvalidArgumentError(f"`{name}` is not supported. {remedy}")
        metric = self.metric_for_best_model
        if str(metric).removeprefix("eval_") not in ("eer", "loss"):
            raise InvalidArgumentError(f"`metric_for_best_model` is {metric!r}; choose eer or loss.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise InvalidArgumentError("`train_sampling_strategy` must be random or sequential: lengths are equal.")
        if self.hub_strategy not in ("every_save", "end"):
            raise InvalidArgumentError("`hub_strategy` must be every_save or end: checkpoints are never pushed.")
        if not self.eval_do_concat_batches:
            raise InvalidArgumentError("`eval_do_concat_batches` must be true: the EER needs all dev scores at once.")
        if self.torch_compile and self.use_cpu:
            raise InvalidArgumentError("`torch_compile` requires a GPU: packed CPU weights do not compile. Omit it.")

    def _initialize_base_class(self) -> None:
        """Run the base class's `__post_init__` with substitutes for the values that it would reject or act on."""
        substitutes: dict[str, object] = {"bf16": False, "torch_compile": False}
        if self.optim == "adam":
            substitutes["optim"] = "adamw_torch"
        if self.lr_scheduler_type == "epoch_cosine":
            substitutes["lr_scheduler_type"] = "cosine"
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            # `None` must survive, because `Learner` resolves it from the size of the model.
            substitutes |= {"activation_checkpointing": False, "gradient_checkpointing": False}
        originals = {name: getattr(self, name) for name in substitutes}
        vars(self).update(substitutes)
        try:
            super().__post_init__()
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from error
        vars(self).update(originals)
