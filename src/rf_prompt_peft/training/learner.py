"""The steps around each task's training: the method's hooks, calibration and the detector's history."""

import copy
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from peft import get_peft_model
from transformers import set_seed

from rf_prompt_peft.adapter.config import PromptSettings, RFPromptConfig
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.prompts.bank import NO_PARENT
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.backbone.encoder import compile_layers
from rf_prompt_peft.backbone.loading import find_cached_commit, load_backbone, load_backbone_config
from rf_prompt_peft.calibration import compute_d_prime
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.history import History, LearnedTask
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.features.cache import FeatureCache
from rf_prompt_peft.features.examples import add_degraded_copies, average_by_recording
from rf_prompt_peft.features.scoring import score_clips
from rf_prompt_peft.features.store import FeatureStore
from rf_prompt_peft.labels import CLASS_NAMES
from rf_prompt_peft.methods.base import Lesson, Method
from rf_prompt_peft.methods.registry import create_adapter_config
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.training.arguments import ContinualArguments
from rf_prompt_peft.training.checkpoints import find_resumable_checkpoint
from rf_prompt_peft.training.trainer import TaskTrainer
from rf_prompt_peft.utils.hardware import needs_activation_checkpointing
from rf_prompt_peft.utils.hub import split_revision

logger = logging.getLogger(__name__)

_MEMORY_FIELDS = ("memory_first_layer", "memory_width", "memory_statistics")


class Learner:
    """A model and a method on this process's device, which learn one task at a time."""

    def __init__(
        self,
        model: AdaptedModel,
        method: Method,
        args: ContinualArguments,
        audio_digests: dict[str, str],
        history: History | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.model, self.method, self.args, self.history = model.to(args.device), method, args, history or History()
        cache = FeatureCache(args.cache_dir, args.cache_max_gb)
        self.features = FeatureStore(
            model,
            audio_digests,
            cache,
            args.precision,
            batch_size=args.eval_batch_size,
            workers=args.dataloader_num_workers,
            progress=args.shows_progress,
            augmentation=augmentation,
        )
        if args.torch_compile:
            compile_layers(model.layer.base_layer)
        cache_status = f"cached in {cache.directory}" if cache.max_bytes else "not cached"
        precision = str(model.layer.precision).removeprefix("torch.")
        logger.info("Computing in %s on %s; frozen features are %s.", precision, args.device, cache_status)

    def learn_task(
        self,
        task: Task,
        index: int,
        checkpoint_dir: Path,
        eval_clips: Sequence[Clip] = (),
        earlier_dev: Sequence[Clip] = (),
    ) -> TaskTrainer:
        """Run one iteration of Algorithm 1, resuming from `checkpoint_dir` if possible, and return its trainer.

        The model is then calibrated and the task is in `history`. Cache entries are reserved for `eval_clips` too.
        `earlier_dev` are the dev clips of all earlier tasks, if they are at hand. They serve only the calibration.
        """
        args = copy.copy(self.args)
        args.output_dir, args.seed = str(checkpoint_dir), self.args.seed + index
        if args.activation_checkpointing is None:
            args.activation_checkpointing = needs_activation_checkpointing(
                self.model.backbone.num_parameters(), args.train_batch_size, args.device
            )
        task = replace(task, train=add_degraded_copies(task.train, self.features.keys.augmentation))
        self.features.reserve_cache_entries([*task.train, *task.dev, *earlier_dev, *eval_clips])
        lesson = Lesson(self.model, task, index, self.features, [learned.name for learned in self.history.tasks])

        set_seed(args.seed)
        self.method.before_task(lesson)
        trainer = TaskTrainer(lesson, self.method, args)
        has_state = bool(self.method.state_dict())

        def run_epochs() -> None:
            self.features.prefill_cache(task.train)
            trainer.train(find_resumable_checkpoint(checkpoint_dir, has_state))

        self.method.learn(lesson, run_epochs)
        # Seeded again, because a resumed run with no remaining epoch has not advanced the RNG.
        set_seed(args.seed)
        self.method.after_task(lesson)
        # TensorBoard writes beside the checkpoints, which are removed after the task.
        if args.should_save and (logs := checkpoint_dir / "runs").exists():
            shutil.copytree(logs, f"{self.args.output_dir}/logs/{checkpoint_dir.name}", dirs_exist_ok=True)
        self._calibrate_model(lesson, earlier_dev)
        return trainer

    def score_clips(self, clips: Sequence[Clip]) -> np.ndarray:
        """Return the calibrated scores of the clips' windows, as a `Detector` of the model would."""
        return CalibratedScorer(self.model).calibrate(torch.from_numpy(score_clips(self.features, clips))).numpy()

    @torch.no_grad()
    def compute_mean_routing(self, task: Task) -> dict[str, Any]:
        """Return each expert's mean routing weight over the task's real eval clips and over its fake ones."""
        means = {}
        for label, name in enumerate(CLASS_NAMES):
            clips, total = [clip for clip in task.eval if clip.label == label], torch.tensor(0)
            for batch in self.features.batches(clips, "Routing"):
                total = total + self.model.bank.compute_routing_weights(batch["query"]).sum(dim=0)
            means[name] = (total / len(clips)).tolist()
        return means

    def record_eers(self, eers: Mapping[str, float]) -> None:
        """Store the model's current eval EERs, by task name, in the last entry of `history`."""
        tasks = self.history.tasks
        tasks[-1] = replace(tasks[-1], eers=[eers.get(task.name) for task in tasks])

    def save_detector(self, directory: Path) -> None:
        DetectorCheckpoint(directory).save(self.model, self.method.state_dict(), self.history)

    def _calibrate_model(self, lesson: Lesson, earlier_dev: Sequence[Clip]) -> None:
        task, layer, dev = lesson.task, self.model.layer, [*lesson.task.dev, *earlier_dev]
        window_differences = lesson.score(dev)
        d_primes = [] if earlier_dev else [learned.separation for learned in self.history.tasks]
        calibration = self.method.calibration(*average_by_recording(dev, window_differences), d_primes)
        layer.config.score_scale, layer.config.score_offset = calibration
        layer.config.reset_threshold()
        differences, labels = average_by_recording(task.dev, window_differences[: len(task.dev)])
        has_both_classes = len(set(labels)) == 2
        parent = NO_PARENT if layer.bank is None else int(layer.bank.parents[-1])
        learned = LearnedTask(
            task.name,
            parent=None if parent == NO_PARENT else parent + 1,
            dev_eer=100 * equal_error_rate(differences, labels) if has_both_classes else None,
            separation=compute_d_prime(differences, labels) if has_both_classes else None,
        )
        self.history = replace(self.history, tasks=[*self.history.tasks, learned])


def create_model(
    backbone: str, prompts: PromptSettings, method: Method, seed: int, saved: RFPromptConfig | None = None
) -> AdaptedModel:
    """Load a backbone, and add the method's adapter with weights that are initialized from `seed`.

    `saved` is the config of a checkpoint, which may predate the current defaults and the backbone's latest commit.
    Its memory features and its commit are kept.
    """
    config, revision = create_adapter_config(method, prompts), saved.revision if saved else None
    if revision:
        # A branch in `backbone` may have moved since the checkpoint.
        backbone, _ = split_revision(backbone)
    num_layers = config.resolve_num_layers(load_backbone_config(backbone, revision=revision).num_hidden_layers)
    base_model = load_backbone(backbone, num_layers, revision)
    set_seed(seed)
    if saved is not None:
        config = replace(config, **{name: getattr(saved, name) for name in _MEMORY_FIELDS})
    return cast(AdaptedModel, get_peft_model(base_model, config, revision=find_cached_commit(backbone, revision)))
