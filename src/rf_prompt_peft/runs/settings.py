"""The digests that identify a run's dataset, and the comparison of two runs' settings."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import xxhash

from rf_prompt_peft.adapter.config import PromptSettings
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.tables.columns import SPLITS
from rf_prompt_peft.utils.text import escape_control_characters

# The digests of each split, which locate a difference between two datasets. Only run.json has this long setting.
DATASET_PARTS_KEY = "dataset_parts"
_BACKBONE_KEY = "model_name_or_path"
_MAX_LISTED_SPLITS = 6


def get_dataset_settings(tasks: Sequence[Task], audio_digests: dict[str, str]) -> dict[str, Any]:
    """Return digests of the dataset's rows and audio. They exclude paths, so the dataset may move."""

    def describe_split(clips: list[Clip]) -> dict[str, Any]:
        return {
            "clips": len(clips),
            "rows": _compute_digest([(clip.dataset, clip.utt_id, clip.label, clip.generator) for clip in clips]),
            "audio": _compute_digest([audio_digests.get(clip.path) for clip in clips]),
        }

    rows = [
        (task.name, split_index, clip.dataset, clip.utt_id, clip.label, audio_digests.get(clip.path))
        for task in tasks
        for split_index, split in enumerate(SPLITS)
        for clip in getattr(task, split)
    ]
    parts = [{"task": task.name} | {split: describe_split(getattr(task, split)) for split in SPLITS} for task in tasks]
    return {"dataset_digest": _compute_digest(rows), DATASET_PARTS_KEY: parts}


def describe_differences(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return a phrase for each difference. A prompt setting that `saved` predates counts as its default."""
    saved, current = asdict(PromptSettings()) | saved, json.loads(json.dumps(current))
    saved_parts, parts = saved.get(DATASET_PARTS_KEY), current.pop(DATASET_PARTS_KEY, None)
    phrases = list(_describe_dataset_differences(saved_parts, parts)) if saved_parts and parts else []
    if len(phrases) > _MAX_LISTED_SPLITS:
        phrases[_MAX_LISTED_SPLITS - 1 :] = [f"{len(phrases) - _MAX_LISTED_SPLITS + 1} more splits differ"]
    return phrases + [
        f"{key} was {saved.get(key)} and is {new}" for key, new in current.items() if saved.get(key) != new
    ]


def omit_local_backbone(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Return `current` without the backbone if both are directories. Resuming checks its weights' fingerprint."""
    are_local = all(Path(settings.get(_BACKBONE_KEY, "")).is_absolute() for settings in (saved, current))
    return {key: value for key, value in current.items() if not (are_local and key == _BACKBONE_KEY)}


def _describe_dataset_differences(saved: list[dict[str, Any]], current: list[dict[str, Any]]) -> Iterator[str]:
    old_names, new_names = ([escape_control_characters(task["task"]) for task in tasks] for tasks in (saved, current))
    if old_names != new_names:
        yield f"the tasks were {', '.join(old_names)} and are {', '.join(new_names)}"
        return
    for name, old_task, new_task in zip(new_names, saved, current, strict=True):
        for split in SPLITS:
            old, new, subject = old_task[split], new_task[split], f"the {split} split of {name}"
            if old["clips"] != new["clips"]:
                yield f"{subject} had {old['clips']:,} clips and has {new['clips']:,}"
            elif old["rows"] != new["rows"]:
                yield f"{subject} has other rows (ids, labels, sources or their order)"
            elif old["audio"] != new["audio"]:
                yield f"{subject} has other audio under the same ids"


def _compute_digest(rows: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())
