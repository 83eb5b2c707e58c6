"""Validation of clip tables before training."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import pandas as pd

from rf_prompt_peft.data.clips import Task
from rf_prompt_peft.data.paths import suggest_path_remedy
from rf_prompt_peft.labels import CLASS_NAMES
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.utils.error_collector import ErrorCollector

# Each of these identifies a clip.
_UNIQUE_KEYS = {"id": ["dataset", "utt_id"], "audio file": ["path"]}


def qualify_with_dataset(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return `dataset/value` for `column`, because ids and generator codes are unique only within a dataset."""
    return rows[column].mask(rows["dataset"] != "", rows["dataset"] + "/" + rows[column])


def check_audio_exists(rows: pd.DataFrame, errors: ErrorCollector) -> None:
    missing_paths = [path for path in rows["path"].unique().tolist() if not os.path.isfile(path)]  # noqa: PTH113
    if missing_paths:
        errors.add("Audio files that do not exist", missing_paths, suggest_path_remedy(Path(missing_paths[0])))


def check_audio_leakage(
    tasks: Sequence[Task], audio_digests: Mapping[str, str], ignored_paths: Collection[str] = frozenset()
) -> None:
    """Check that no eval clip has the audio of a train or dev clip of any task under another name.

    Args:
        tasks: The tasks of a run.
        audio_digests: The digest of each path's audio. A clip without an entry is not checked.
        ignored_paths: Files whose digest identifies no recording, such as digital silence. No clip with the digest of
            one of them is reported.

    Raises:
        DatasetError: An eval clip has the digest of a train or dev clip. The message lists both files.
    """
    ignored_digests = {None, *map(audio_digests.get, ignored_paths)}
    sources: dict[str, dict[str, str]] = {}
    for task in tasks:
        for split, clips in (("train", task.train), ("dev", task.dev)):
            for clip in clips:
                if audio_digests.get(clip.path) not in ignored_digests:
                    sources.setdefault(audio_digests[clip.path], {})[clip.path] = f"{task.name}/{split}"
    leaks = []
    for task in tasks:
        for clip in task.eval:
            copies = sources.get(audio_digests.get(clip.path, ""), {})
            if copy := next((path for path in copies if path != clip.path), None):
                leaks.append(f"{clip.path} in {task.name}/eval equals {copy} in {copies[copy]}")
    with ErrorCollector() as errors:
        remedy = "Remove one clip of each pair: an EER on training audio is too low."
        errors.add("Eval clips whose audio is also in a train or dev split", leaks, remedy)


def check_duplicates(rows: pd.DataFrame, errors: ErrorCollector) -> None:
    """Check that no id and no audio file is listed twice."""
    location_columns = [column for column in ("task", "split") if column in rows]
    for key_name, columns in _UNIQUE_KEYS.items():
        duplicates = rows[rows.duplicated(columns, keep=False)]
        names = qualify_with_dataset(duplicates, "utt_id") if key_name == "id" else duplicates["path"]
        locations: dict[str, list[str]] = {}
        for name, location in zip(names.tolist(), duplicates[location_columns].to_numpy().tolist(), strict=True):
            locations.setdefault(name, []).append("/".join(location))
        errors.add(
            f"Clips whose {key_name} is listed more than once",
            [f"{name} (in {' and '.join(splits[:3])})" for name, splits in locations.items()],
            "Keep each clip in one split of one task, and give different clips different ids.",
        )
        rows = rows.drop_duplicates(columns)


def find_missing_classes(rows: pd.DataFrame, splits: Collection[str] = SPLITS) -> list[str]:
    present = set(rows[["task", "split", "label"]].drop_duplicates().itertuples(index=False, name=None))
    return [
        f"{task}/{split} has no {class_name} clip"
        for task in rows["task"].unique()
        for split in splits
        for label, class_name in enumerate(CLASS_NAMES)
        if (task, split, label) not in present
    ]


def check_tasks(rows: pd.DataFrame, errors: ErrorCollector, splits: Collection[str] = SPLITS) -> None:
    """Check classes and duplicates. A task may oversample by repeating rows within its training split."""
    errors.add(
        "Splits that lack a class", find_missing_classes(rows, splits), "Every split needs real and fake clips."
    )
    rows = rows[rows["split"].isin(splits)]
    is_repeated = rows.duplicated(["task", "split", "dataset", "utt_id", "path", "label"])
    check_duplicates(rows[~(is_repeated & (rows["split"] == "train"))], errors)


def check_same_clips(protocols: dict[str, pd.DataFrame], errors: ErrorCollector) -> None:
    """Check that all protocols partition the same pool, without which their results are not comparable."""
    columns = ["dataset", "utt_id", "path", "label", "split"]
    clips = pd.concat(rows[columns].drop_duplicates().assign(protocol=name) for name, rows in protocols.items())
    mismatches = clips[clips.groupby(columns)["protocol"].transform("size") < len(protocols)]
    descriptions = qualify_with_dataset(mismatches, "utt_id") + " in " + mismatches["split"]
    protocol_names = mismatches["protocol"].groupby(descriptions.to_numpy()).agg(" and ".join)
    errors.add(
        "Clips that differ between protocols",
        [f"{clip} (listed by {names})" for clip, names in protocol_names.items()],
        "Every protocol must list each clip with the same path, label and split.",
    )
