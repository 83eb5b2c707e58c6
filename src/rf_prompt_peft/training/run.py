"""`rf-prompt train`: the tasks of a dataset, in order."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.backbone.loading import load_backbone_config
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.detector_checkpoint import HISTORY_NAME
from rf_prompt_peft.checkpoint.history import History
from rf_prompt_peft.data import Task, limit_fakes, load_tasks
from rf_prompt_peft.data.validation import check_audio_leakage
from rf_prompt_peft.errors import CheckpointError, DatasetError, InvalidArgumentError
from rf_prompt_peft.features.keys import check_first_windows
from rf_prompt_peft.labels import CLASS_NAMES
from rf_prompt_peft.methods import Method, create_method, get_method_settings
from rf_prompt_peft.methods.registry import create_adapter_config
from rf_prompt_peft.metrics import SCORES_NAME, compute_eval_metrics, write_scores
from rf_prompt_peft.report import write_run_report
from rf_prompt_peft.runs import RunDirectory
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.training import results as run_results
from rf_prompt_peft.training.arguments import ContinualArguments, RunArguments
from rf_prompt_peft.training.checkpoints import read_checkpoint_config
from rf_prompt_peft.training.learner import Learner, create_model
from rf_prompt_peft.training.publishing import Publisher
from rf_prompt_peft.training.recordings import expand_tasks
from rf_prompt_peft.utils.distributed import broadcast_from_main, synchronize_errors

logger = logging.getLogger(__name__)


def run_continual(
    run: RunArguments, args: ContinualArguments, prompts: PromptSettings | None = None
) -> dict[str, Any]:
    """Learn a dataset's tasks in order. An interrupted run is resumed, and a finished one is left unchanged.

    Args:
        run: The dataset, the backbone and the method.
        args: The training arguments of each task. The run is written to `args.output_dir`.
        prompts: The adapter's settings. Default: the paper's.

    Returns:
        The content of `results.json`.

    Raises:
        InvalidArgumentError: An argument is invalid.
        DatasetError: The dataset is missing or malformed.
        OutputError: `args.output_dir` is locked, holds another run or is on a full disk.
        DivergenceError: The loss or the weights became non-finite.
        HubError: The final push failed. The run is complete on disk.
    """
    prompts = prompts or PromptSettings()
    prompts.validate()
    method, tasks = create_method(run.method), _load_tasks(run, args.seed)
    directory, publisher = RunDirectory(str(args.output_dir)), Publisher(args)
    # Validating a large dataset's audio takes minutes, so the options are checked first.
    create_adapter_config(method, prompts)
    with synchronize_errors() as is_main:
        if is_main:
            directory.check_settings(run_results.get_option_settings(run, prompts, args))
            if directory.read_results() is None:
                load_backbone_config(run.model_name_or_path, prompts.num_layers)
    paths = (clip.path for task in tasks for clip in (*task.train, *task.dev, *task.eval))
    digests, silent_paths = check_first_windows(paths, args.shows_progress)
    if silent_paths and args.process_index == 0:
        logger.warning(
            "%d audio files are under half a second or start with four silent seconds. They are still used, "
            "as in the paper's code:\n  %s",
            len(silent_paths),
            "\n  ".join(map(repr, silent_paths)),
        )
    # A run that an earlier release started without these checks can still be resumed.
    if not broadcast_from_main(directory.has_outputs()):
        check_audio_leakage(tasks, digests, frozenset(silent_paths))
        _check_task_sizes(tasks, method)
    settings = run_results.get_run_settings(run, prompts, args, tasks, digests)
    if run.all_windows:
        tasks, settings["speech_digest"] = expand_tasks(tasks, args.shows_progress)
    with directory.acquire_lock(settings) as results:
        if results is None:
            if adapters := directory.list_adapters():
                model, history = _restore_model(adapters, run.model_name_or_path, method)
            else:
                saved_config = read_checkpoint_config(directory.get_checkpoint_directory(0))
                model = create_model(run.model_name_or_path, prompts, method, args.seed, saved_config)
                history = History(get_method_settings(run.method)["method"])
            args = copy.copy(args)
            args.precision = settings["precision"]
            learner = Learner(model, method, args, digests, history, run.get_augmentation(args.seed))
            results = _learn_tasks(learner, tasks, directory, publisher)
            results["seed"] = args.seed
            dataset = os.fspath(run.dataset) if isinstance(run.dataset, str | os.PathLike) else None
            results |= run_results.get_provenance({"dataset": dataset, "protocol": run.protocol} | settings)
            with synchronize_errors() as is_main:
                if is_main:
                    write_run_report(directory.path, results)
                    directory.finish_run(results)
    publisher.push_adapters(directory.list_adapters())
    return results


def _check_task_sizes(tasks: list[Task], method: Method) -> None:
    for task in tasks:
        for label, class_name in enumerate(CLASS_NAMES):
            if (count := len({clip.path for clip in task.train if clip.label == label})) < method.min_training_clips:
                raise DatasetError(
                    f"The task {task.name!r} has {count} different {class_name} training clips, and this method needs "
                    f"{method.min_training_clips}: its weights would reveal single clips. Add more."
                )


def _learn_tasks(learner: Learner, tasks: list[Task], directory: RunDirectory, publisher: Publisher) -> dict[str, Any]:
    """Learn the tasks that `directory` lacks, and return the metrics of all tasks."""
    names, finished = [task.name for task in tasks], directory.read_task_results()
    pooled = Task("all tasks", *([clip for task in tasks for clip in getattr(task, split)] for split in SPLITS))
    sequence = [pooled] if learner.method.learns_at_once else tasks
    for index in range(len(finished), len(sequence)):
        earlier_dev = [clip for task in sequence[:index] for clip in task.dev]
        checkpoint_dir = directory.get_checkpoint_directory(index)
        trainer = learner.learn_task(sequence[index], index, checkpoint_dir, pooled.eval, earlier_dev)
        scores = learner.score_clips(pooled.eval)
        metrics = compute_eval_metrics(tasks, scores)
        finished.append(run_results.get_learning_curve(sequence[index].name, trainer) | {"eval": metrics})
        learner.record_eers(
            {name: group["eer"] for name, group in ({pooled.name: metrics} | metrics["by_task"]).items()}
        )
        with synchronize_errors() as is_main:
            if is_main:
                with directory.stage_task(index, finished[-1]) as staging:
                    learner.save_detector(staging / "adapter")
                    write_scores(staging / SCORES_NAME, tasks, scores)
        if index + 1 < len(sequence):
            logger.info("%s\n", run_results.format_matrix(run_results.summarize_run(names, finished)))
            publisher.push_adapters(directory.list_adapters(), is_final=False)

    results = run_results.summarize_run(names, finished, learner.method.learns_at_once)
    if learner.model.layer.bank is not None:
        learner.features.reserve_cache_entries(pooled.eval)
        results["routing"] = {task.name: learner.compute_mean_routing(task) for task in tasks}
    return results


def _load_tasks(run: RunArguments, seed: int) -> list[Task]:
    if run.dataset is None:
        raise InvalidArgumentError("`dataset` is missing. Pass a directory of tasks, a prepared dataset or a Hub id.")
    tasks = load_tasks(run.dataset, run.protocol, run.data_root, seed)
    return tasks if run.unique_fakes is None else [limit_fakes(task, run.unique_fakes, seed) for task in tasks]


def _restore_model(adapters: list[Path], backbone: str, method: Method) -> tuple[AdaptedModel, History]:
    """Load the model and the history of the last finished task, and restore the state of `method`."""
    logger.info("Resuming after task %d.", len(adapters))
    checkpoint = DetectorCheckpoint(adapters[-1])
    if len((history := checkpoint.read_history()).tasks) != len(adapters):
        raise CheckpointError(
            f"{checkpoint} lacks its {HISTORY_NAME}. Restore it, or remove {adapters[-1].parent} to repeat the task."
        )
    method.load_state_dict(checkpoint.read_method_state())
    # A Hub backbone is loaded at the recorded commit. A directory may have moved.
    location = backbone if Path(backbone).expanduser().is_dir() else None
    return DetectorCheckpoint.resolve(adapters[-1]).load_model(location, is_trainable=True), history
