"""The train and dev splits of a task that is given as real and fake recordings."""

import logging
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import xxhash

from rf_prompt_peft.audio import WINDOW_SAMPLES, Recording
from rf_prompt_peft.audio.decoding import stream_channels
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.features.keys import map_audio_files
from rf_prompt_peft.labels import CLASS_NAMES, FAKE, REAL
from rf_prompt_peft.training.recordings import RecordingIndex, expand_to_windows

logger = logging.getLogger(__name__)

MIN_RECORDINGS, MIN_WINDOWS = 2, 10
_DEV_FRACTION = 0.2
# Files above this absolute cosine similarity are one recording, whatever their name, gain, rate or format.
_DUPLICATE_SIMILARITY = 0.98
# Across the classes the bound is stricter, because a neural codec's fake can follow its source's waveform closely.
_IDENTICAL_SIMILARITY = 0.9999
_SKETCH_SIZE, _SIMILARITY_BATCH_SIZE = 256, 256
_SKETCH_SIGNS = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), WINDOW_SAMPLES)


def split_train_dev(
    name: str, paths: Mapping[int, Sequence[str]], indices: Mapping[str, RecordingIndex], seed: int
) -> tuple[Task, dict[str, Any]]:
    """Split the recordings of each label into train and dev windows. Return the task and the audio used by class.

    The split depends only on the audio and `seed`, and all duplicates of a recording are in the same split. The
    smaller class's training windows are oversampled to balance the classes.
    """
    clips = {label: _list_distinct_clips(name, label, class_paths, indices) for label, class_paths in paths.items()}
    sketches = map_audio_files(_compute_sketch, (clip.path for class_clips in clips.values() for clip in class_clips))
    _reject_shared_audio(clips.get(REAL, []), clips.get(FAKE, []), sketches)
    train, dev, usage = [], [], {}
    for label, class_clips in clips.items():
        groups = _group_duplicates(class_clips, _stack_sketches(class_clips, sketches))
        window_counts = [len(indices[group[0].path].window_digests) for group in groups]
        if len(groups) < MIN_RECORDINGS or sum(window_counts) < MIN_WINDOWS:
            raise DatasetError(
                f"Learning requires at least {MIN_RECORDINGS} different {CLASS_NAMES[label]} recordings with "
                f"{MIN_WINDOWS} windows of speech in total, such as {MIN_WINDOWS} clips or 40 s of speech. There are "
                f"{len(groups)} with {sum(window_counts)}. Add more: 100 clips are a good start."
            )
        dev_groups = _select_dev_groups(groups, window_counts, seed)
        dev_clips = [clip for index in sorted(dev_groups) for clip in groups[index]]
        train_clips = [clip for index, group in enumerate(groups) if index not in dev_groups for clip in group]
        train.append(expand_to_windows(train_clips, indices))
        dev += expand_to_windows(dev_clips, indices)
        usage[CLASS_NAMES[label]] = {
            "files": len(paths[label]),
            "recordings": len(groups),
            "dev_recordings": len(dev_groups),
            "windows": sum(len(indices[clip.path].window_digests) for clip in class_clips),
            "speech_seconds": sum(indices[clip.path].speech_seconds for clip in class_clips),
            "seconds": sum(indices[path].seconds for path in paths[label]),
        }
    balanced = islice(zip(*map(cycle, train), strict=True), max(map(len, train)))
    return Task(name, [example for examples in balanced for example in examples], list(dev), []), usage


def _list_distinct_clips(
    name: str, label: int, paths: Sequence[str], indices: Mapping[str, RecordingIndex]
) -> list[Clip]:
    """Return one clip per distinct speech content, identified and sorted by its digest."""
    paths_by_digest = {}
    for path in paths:
        if reason := indices[path].skip_reason:
            logger.warning("Skipped %r: %s.", path, reason)
        else:
            paths_by_digest[indices[path].digest] = path
    return [Clip(digest, path, label, dataset=name) for digest, path in sorted(paths_by_digest.items())]


def _select_dev_groups(groups: Sequence[list[Clip]], window_counts: Sequence[int], seed: int) -> set[int]:
    """Select recordings with up to a fifth of the windows and, if those are too few, the shortest other one."""
    # Sorted by hash, so that adding files to a directory changes few of its dev recordings.
    order = sorted(range(len(groups)), key=lambda i: xxhash.xxh3_64_intdigest(groups[i][0].utt_id.encode(), seed))
    selected: set[int] = set()
    capacity = round(_DEV_FRACTION * sum(window_counts))
    for index in order:
        if window_counts[index] <= capacity and len(selected) < max(1, round(_DEV_FRACTION * len(groups))):
            selected.add(index)
            capacity -= window_counts[index]
    remaining = [index for index in order if index not in selected]
    shortest = min(remaining, key=window_counts.__getitem__)
    # One short clip must not stand in for several long recordings.
    is_too_small = capacity > _DEV_FRACTION * sum(window_counts) / 2 and len(remaining) > 1
    return selected | {shortest} if is_too_small or not selected else selected


def _reject_shared_audio(real: list[Clip], fake: list[Clip], sketches: Mapping[str, np.ndarray]) -> None:
    real_sketches, real_ids, pairs = _stack_sketches(real, sketches), np.array([clip.utt_id for clip in real], str), []
    for clip in fake:
        is_same = (np.abs(real_sketches @ sketches[clip.path]) > _IDENTICAL_SIMILARITY) | (real_ids == clip.utt_id)
        pairs += [f"{real[index].path} and {clip.path}" for index in np.flatnonzero(is_same)[:1]]
    if pairs:
        raise DatasetError("\n  ".join(["The same audio is given as real and as fake. Remove one of each:", *pairs]))


def _stack_sketches(clips: list[Clip], sketches: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.array([sketches[clip.path] for clip in clips]).reshape(-1, _SKETCH_SIZE)


def _group_duplicates(clips: list[Clip], sketches: np.ndarray) -> list[list[Clip]]:
    group_ids = np.arange(len(clips))
    for start in range(0, len(clips), _SIMILARITY_BATCH_SIZE):
        is_duplicate = np.abs(sketches[start : start + _SIMILARITY_BATCH_SIZE] @ sketches.T) > _DUPLICATE_SIMILARITY
        for row in is_duplicate[is_duplicate.sum(axis=1) > 1]:
            group_ids[np.isin(group_ids, group_ids[row])] = group_ids[row].min()
    groups: dict[int, list[Clip]] = {}
    for clip, group_id in zip(clips, group_ids.tolist(), strict=True):
        groups.setdefault(group_id, []).append(clip)
    return list(groups.values())


def _compute_sketch(path: str) -> np.ndarray:
    """Return a unit-norm random projection of the whole recording, which preserves cosine similarities."""
    sketch = np.zeros(_SKETCH_SIZE)
    for index, block in enumerate(stream_channels(Recording(path))):
        # With unequal weights, an inverted channel does not cancel the other.
        samples = (block - block.mean(axis=0)) @ 0.5 ** np.arange(block.shape[1])
        signed = samples * np.roll(_SKETCH_SIGNS, index)[: len(samples)]
        sketch += np.bincount(np.arange(len(signed)) % _SKETCH_SIZE, signed, _SKETCH_SIZE)
    return sketch / (np.linalg.norm(sketch) or 1)
