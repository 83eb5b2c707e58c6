"""`rf-prompt learn`: one more task for a detector, from recordings and none of the earlier tasks' audio."""

import contextlib
import copy
import logging
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.checkpoint.detector_checkpoint import FILE_NAMES
from rf_prompt_peft.data import Task, load_tasks, materialize_audio
from rf_prompt_peft.errors import InvalidArgumentError, OutputError
from rf_prompt_peft.features.examples import group_by_recording
from rf_prompt_peft.features.keys import compute_audio_digests
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.methods import create_method
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.training.arguments import ContinualArguments, TeachArguments
from rf_prompt_peft.training.base_detector import resolve_base_detector
from rf_prompt_peft.training.checkpoints import read_checkpoint_config
from rf_prompt_peft.training.effects import check_label_consistency, describe_effect, measure_errors
from rf_prompt_peft.training.learner import Learner, create_model
from rf_prompt_peft.training.publishing import Publisher
from rf_prompt_peft.training.recordings import index_recordings
from rf_prompt_peft.training.results import get_learning_curve, get_provenance, get_run_settings
from rf_prompt_peft.training.splitting import split_train_dev
from rf_prompt_peft.utils.distributed import synchronize_errors

logger = logging.getLogger(__name__)


def teach(
    request: TeachArguments,
    args: ContinualArguments,
    prompts: PromptSettings | None = None,
    explicit_settings: Collection[str] = (),
) -> dict[str, Any]:
    """Write a detector with one more task to `args.output_dir`. The original detector is not modified.

    Args:
        request: The recordings, the task's name and the detector to start from.
        args: The training arguments.
        prompts: A new detector's settings. For a saved detector, they must not contradict its own.
        explicit_settings: The names of the `prompts` fields that must match a saved detector even at their default.

    Returns:
        The content of `results.json`. Its `eers` holds the error rates before and after, in percent, the new task's
        first, and `audio` says how much audio of each class was used.

    Raises:
        InvalidArgumentError: An argument is missing or contradicts the saved detector.
        CheckpointError: The detector is missing or corrupt.
        DatasetError: A class has too little speech, a recording is in both, or the labels contradict the detector.
        OutputError: `args.output_dir` is locked, holds other work or is inside the original detector.
        HubError: The download or the push failed.
    """
    sources = {label: audio for label, audio in ((REAL, request.real), (FAKE, request.fake)) if _is_given(audio)}
    if not (sources and request.name.strip()):
        raise InvalidArgumentError("`name` is required, and `real`, `fake` or both: the task's name and recordings.")
    directory, publisher = RunDirectory(str(args.output_dir)), Publisher(args)
    _reject_earlier_release(directory)
    base = resolve_base_detector(request, prompts or PromptSettings(), explicit_settings, directory)
    method, backbone = create_method(base.run.method), base.run.model_name_or_path
    if len(sources) < 2 and (method.requires_both_classes or not base.checkpoint):
        subject = f"The method '{base.run.method}'" if base.checkpoint else "A new detector"
        raise InvalidArgumentError(
            f"{subject} needs both `real` and `fake`. Only a saved memory learns from one class."
        )
    if base.checkpoint and directory.read_results() is None:
        method.load_state_dict(base.checkpoint.read_method_state())
    augmentation = request.get_augmentation(args.seed)
    check_tasks = []
    if request.check:
        check_tasks = load_tasks(request.check, request.protocol, request.data_root, args.seed, splits=("eval",))

    with tempfile.TemporaryDirectory(prefix="rf-prompt-") as audio_directory:
        paths = {label: _list_paths(audio, Path(audio_directory)) for label, audio in sources.items()}
        indices = index_recordings((path for group in paths.values() for path in group), args.shows_progress)
        task, usage = split_train_dev(request.name, paths, indices, args.seed)
        digests = compute_audio_digests((c.path for other in check_tasks for c in other.eval), args.shows_progress)
        check_tasks = _exclude_learned_clips(check_tasks, task, digests)
        recording_digests = {path: index.digest for path, index in indices.items()}
        all_tasks, all_digests = [task, *check_tasks], recording_digests | digests
        settings = get_run_settings(base.run, base.prompts, args, all_tasks, all_digests, base.checkpoint)
        settings["augmentation"] = augmentation.describe_settings()
        settings["detector_digest"] = base.checkpoint and base.checkpoint.compute_weights_digest()
        with directory.acquire_lock(settings, extra_patterns=("adapter_*", *FILE_NAMES)) as results:
            if results is None:
                with _use_temporary_cache(args, directory.path / "checkpoints" / "features") as args:
                    args.precision = settings["precision"]
                    if base.checkpoint:
                        model = base.checkpoint.load_model(backbone, is_trainable=True)
                    else:
                        saved_config = read_checkpoint_config(directory.get_checkpoint_directory(0))
                        model = create_model(backbone, base.prompts, method, args.seed, saved_config)
                    learner = Learner(model, method, args, digests, base.history, augmentation)
                    results = _learn_task(learner, task, check_tasks, directory, request.allow_contradiction)
                results |= {"audio": usage} | get_provenance(settings)
                with synchronize_errors() as is_main:
                    if is_main:
                        with directory.stage_detector(len(base.history.tasks), results) as staging:
                            learner.save_detector(staging)
    publisher.push_adapters([directory.path])
    return results


def _reject_earlier_release(directory: RunDirectory) -> None:
    """Such a run identified its recordings by their first windows, so its audio cannot be compared with this one's."""
    results = directory.read_results() or {}
    if "eers" in results and "audio" not in results:
        raise OutputError(
            f"{directory.path} holds a finished detector of an earlier release, which learned only the first window "
            "of each recording. It is unchanged and still works. To learn from all speech, choose another "
            "`output_dir`."
        )


def _exclude_learned_clips(check_tasks: list[Task], task: Task, digests: dict[str, str]) -> list[Task]:
    """Drop the eval clips that start like one of the new task's recordings, and tasks that have no others."""
    paths = [clip.path for clip in (*task.train, *task.dev)] if check_tasks else []
    learned = set(compute_audio_digests(paths, progress=False).values())
    if count := sum(digest in learned for digest in digests.values()):
        logger.warning("%d eval clips of `check` are among the new recordings, and are not checked.", count)
    kept = (replace(other, eval=[c for c in other.eval if digests[c.path] not in learned]) for other in check_tasks)
    return [other for other in kept if other.eval]


def _is_given(audio: Any) -> bool:
    return audio is not None and not (isinstance(audio, str) and not audio)


def _list_paths(audio: Any, audio_directory: Path) -> list[str]:
    """Return the files of a directory, a file, a list of these or an audio column."""
    return materialize_audio(
        Path(audio).expanduser() if isinstance(audio, str | os.PathLike) else audio, audio_directory
    )


@contextlib.contextmanager
def _use_temporary_cache(args: ContinualArguments, cache_dir: Path) -> Iterator[ContinualArguments]:
    """Without `args.cache_dir`, features of the user's audio are deleted on exit or, after a kill, by the next run."""
    args = copy.copy(args)
    args.cache_dir = args.cache_dir or str(cache_dir)
    try:
        yield args
    finally:
        shutil.rmtree(cache_dir, ignore_errors=True)


def _learn_task(
    learner: Learner, task: Task, check_tasks: list[Task], directory: RunDirectory, allow_contradiction: bool
) -> dict[str, Any]:
    index = len(learner.history.tasks)
    splits = [(task.name, "dev", task.dev), *((other.name, "eval", other.eval) for other in check_tasks)]
    eval_clips = [clip for other in check_tasks for clip in other.eval]
    originals = group_by_recording([*task.train, *task.dev])
    learner.features.reserve_cache_entries([*originals, *eval_clips])
    if index and not allow_contradiction:
        check_label_consistency(learner, originals)
    before = [measure_errors(learner, clips) if index else None for *_, clips in splits]
    trainer = learner.learn_task(task, index, directory.get_checkpoint_directory(index), eval_clips)
    rows: list[dict[str, Any]] = [
        {"task": name, "split": split} | describe_effect(errors, measure_errors(learner, clips))
        for (name, split, clips), errors in zip(splits, before, strict=True)
    ]
    learner.record_eers({row["task"]: row["after"] for row in rows[1:]})
    names = [learned.name for learned in learner.history.tasks]
    return {"tasks": names, "eers": rows, "training": [get_learning_curve(task.name, trainer)]}
