"""Loading of the results, scores and expert bank of finished runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from rf_prompt_peft.adapter.prompts.bank import NO_PARENT
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import CheckpointError, FormatVersionError, InvalidArgumentError, RFPromptError
from rf_prompt_peft.labels import FAKE
from rf_prompt_peft.metrics import SCORES_NAME, eer_interval, equal_error_rate
from rf_prompt_peft.metrics.summary import iterate_generator_trials
from rf_prompt_peft.metrics.trials import read_trials
from rf_prompt_peft.report.names import number_names, truncate_label
from rf_prompt_peft.runs import RunDirectory

_REQUIRED_KEYS = ("tasks", "full_eer_matrix", "average_eer", "average_forgetting", "eval", "training", "settings")


class EEREstimate(NamedTuple):
    """An EER and its 95% interval, in percent."""

    eer: float
    low: float
    high: float
    fake_count: int


@dataclass(frozen=True)
class BankTensors:
    """Tensors have shape (expert, layer, token, hidden). An expert without a parent equals its residual."""

    experts: Tensor
    residuals: Tensor
    parents: list[int | None]


@dataclass(frozen=True)
class Run:
    name: str
    results: dict[str, Any]
    # The final detector's scores, without the clips' paths.
    trials: pd.DataFrame
    bank: BankTensors | None

    @property
    def tasks(self) -> list[str]:
        return self.results["tasks"]

    @property
    def eer_matrix(self) -> np.ndarray:
        """The EERs, of shape (after task, on task)."""
        return np.array(self.results["full_eer_matrix"], dtype=float)

    @property
    def is_joint(self) -> bool:
        return len(self.eer_matrix) < len(self.tasks)

    @property
    def unlearned_mask(self) -> np.ndarray:
        """True for the entries of `eer_matrix` on a task that is not yet learned."""
        return np.triu(np.full(self.eer_matrix.shape, not self.is_joint), k=1)

    @property
    def pooled_eer(self) -> EEREstimate:
        metrics = self.results["eval"]
        low, high = metrics["eer_interval"]
        return EEREstimate(metrics["eer"], low, high, metrics["fake"])

    @property
    def dataset_digest(self) -> str | None:
        """Equal for runs on the same clips, splits and tasks."""
        return self.results["settings"].get("dataset_digest")

    @cached_property
    def eer_by_generator(self) -> dict[str, EEREstimate]:
        estimates = {}
        for name, scores, labels in iterate_generator_trials(self.trials):
            eer, (low, high) = equal_error_rate(scores, labels), eer_interval(scores, labels)
            estimates[name] = EEREstimate(100 * eer, 100 * low, 100 * high, int(np.sum(labels == FAKE)))
        return estimates

    def split_trials_by_task(self) -> list[pd.DataFrame]:
        """Match tasks by name, or by position if Unicode normalization changed the name in the score file."""
        groups = dict(list(self.trials.groupby("task", sort=False)))
        return [groups.get(name, fallback) for name, fallback in zip(self.tasks, groups.values(), strict=True)]


def read_runs(directories: Sequence[str | Path]) -> list[Run]:
    """Read finished runs, and give them unique names. If their datasets differ, each name has a dataset number."""
    paths = {Path(directory).expanduser().resolve(): Path(directory).expanduser() for directory in directories}
    if not paths:
        raise InvalidArgumentError("No run was given. Pass the output directory of at least one finished run.")
    runs = [read_run(path, _read_finished_results(path)) for path in paths.values()]
    digests = list(dict.fromkeys(run.dataset_digest for run in runs))
    names = _build_unique_names(list(paths))
    if len(digests) > 1:
        names = [
            f"{name} (data {digests.index(run.dataset_digest) + 1})" for run, name in zip(runs, names, strict=True)
        ]
    if len(set(map(truncate_label, names))) < len(names):
        names = number_names(names)
    return [replace(run, name=name) for run, name in zip(runs, names, strict=True)]


def read_run(path: Path, results: dict[str, Any]) -> Run:
    # The top-level copies are written last, and remain if the task directories are deleted to free disk space.
    last_task = RunDirectory(path).get_task_directory(len(results["full_eer_matrix"]) - 1)
    directory = last_task if last_task.exists() else path
    if not (scores_path := directory / SCORES_NAME).is_file():
        raise CheckpointError(f"{scores_path} is missing, and the report requires it. Copy the run again.")
    trials = read_trials(scores_path)[0].reindex(columns=["utt_id", "task", "dataset", "generator", "label", "score"])
    if len(trials) != results["eval"]["real"] + results["eval"]["fake"] or trials.isna().any(axis=None):
        raise CheckpointError(f"{scores_path} does not match the clips of this run's results. Copy the run again.")
    bank = _read_bank(DetectorCheckpoint(directory / "adapter"))
    return Run(_build_unique_names([path.resolve()])[0], results, trials, bank)


def _read_bank(checkpoint: DetectorCheckpoint) -> BankTensors | None:
    """Read only the bank's tensors. Return `None` if the adapter has no bank, or its weights were deleted."""
    try:
        with checkpoint.open_tensors() as file:
            keys = file.keys()
            if not (parents_key := next((key for key in keys if key.endswith(".rf_prompt_bank.parents")), None)):
                return None
            prefix, parents = parents_key.removesuffix("parents"), file.get_tensor(parents_key).tolist()
            experts = torch.stack([file.get_tensor(f"{prefix}experts.{index}") for index in range(len(parents))])
            residuals = experts.float() - file.get_tensor(f"{prefix}bases").float()
    except CheckpointError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    return BankTensors(experts.float(), residuals, [None if parent == NO_PARENT else parent for parent in parents])


def _read_finished_results(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        raise CheckpointError(f"{path} is not a directory. Pass the output directory of a finished run.")
    try:
        results = RunDirectory(path).read_results() or {}
    except FormatVersionError:
        raise
    except RFPromptError as error:
        raise CheckpointError(f"The results.json of {path} is corrupt or not a run's. Copy the run again.") from error
    if all(key in results for key in _REQUIRED_KEYS):
        return results
    if "eers" in results:
        raise CheckpointError(
            f"{path} is from `rf-prompt learn`, which saves no scores. Its EERs are in results.json."
        )
    if not results and RunDirectory(path).is_started():
        raise CheckpointError(
            f"{path} has no results.json, so its run is unfinished. Repeat its command to resume it."
        )
    if RunDirectory(path.resolve().parent).is_started():
        raise CheckpointError(f"{path} is a subdirectory of a run. Pass its parent directory.")
    if nested_runs := [
        child for child in (*path.glob("*"), *path.glob("*/seed-*")) if RunDirectory(child).is_started()
    ]:
        raise CheckpointError(f"{path} is not a run, but contains runs. Pass each, such as {min(nested_runs)}.")
    raise CheckpointError(f"{path} has no results.json of a run. Pass the output directory of `rf-prompt train`.")


def _build_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest unique path suffixes. The name of a study's run always includes its parent directory."""
    depth = 2 if any(path.name.startswith("seed-") for path in paths) else 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return ["/".join(path.parts[-depth:]) for path in paths]
