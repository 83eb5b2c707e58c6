"""The speech windows of whole recordings, as weighted examples."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from rf_prompt_peft.audio import SAMPLE_RATE, Recording, standardize_window
from rf_prompt_peft.audio.windows import WindowIterator
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.errors import InvalidAudioError
from rf_prompt_peft.features.examples import WindowExample, to_example
from rf_prompt_peft.features.keys import compute_window_digest, map_audio_files

logger = logging.getLogger(__name__)

_SKIPPED_VERDICTS = ("too short", "silent", "no speech")
# A recording is never down-weighted below this many windows on account of the others' small total.
_MIN_WEIGHT_LIMIT = 4


@dataclass(frozen=True)
class RecordingIndex:
    """A recording's speech windows. If it has none, `skip_reason` says why."""

    window_digests: tuple[str, ...] = ()
    speech_seconds: float = 0.0
    seconds: float = 0.0
    skip_reason: str = ""

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(self.window_digests).encode())


def index_recordings(paths: Iterable[str], progress: bool) -> dict[str, RecordingIndex]:
    """Decode each recording completely. One `DatasetError` lists all invalid files."""
    return map_audio_files(_index_recording, paths, "Finding speech", progress)


def expand_tasks(tasks: Sequence[Task], progress: bool) -> tuple[list[Task], str]:
    """Replace the train and dev clips with their speech windows. Also return a digest of all those windows."""
    indices = index_recordings(list_training_paths(tasks), progress)
    window_count = sum(len(index.window_digests) for index in indices.values())
    message = "Using %d speech windows of %d clips. The %d clips without speech keep their first window."
    logger.info(message, window_count, len(indices), sum(bool(index.skip_reason) for index in indices.values()))
    expanded = [
        replace(task, train=[*expand_to_windows(task.train, indices)], dev=[*expand_to_windows(task.dev, indices)])
        for task in tasks
    ]
    return expanded, compute_speech_digest(tasks, indices)


def list_training_paths(tasks: Sequence[Task]) -> list[str]:
    return list(dict.fromkeys(clip.path for task in tasks for clip in (*task.train, *task.dev)))


def compute_speech_digest(tasks: Sequence[Task], indices: Mapping[str, RecordingIndex]) -> str:
    return xxhash.xxh3_64_hexdigest("".join(indices[path].digest for path in list_training_paths(tasks)).encode())


def expand_to_windows(clips: Sequence[Clip], indices: Mapping[str, RecordingIndex]) -> list[WindowExample]:
    """Replace each clip with its speech windows, weighted within its class. One without speech keeps its first."""
    weights: dict[str, float] = {}
    for label in {clip.label for clip in clips}:
        counts = {clip.path: len(indices[clip.path].window_digests) or 1 for clip in clips if clip.label == label}
        weights |= dict(zip(counts, compute_window_weights(list(counts.values())), strict=True))
    examples = []
    for clip in clips:
        example, digests = replace(to_example(clip), weight=weights[clip.path]), indices[clip.path].window_digests
        examples += [replace(example, window_index=i, window_digest=d) for i, d in enumerate(digests)] or [example]
    return examples


def compute_window_weights(window_counts: Sequence[int]) -> list[float]:
    """Return the weight of each recording's windows, so that one long recording cannot dominate its class.

    A recording with more windows than the median has the total weight sqrt(count * median), and none has more than
    all the others together.
    """
    counts = np.array(window_counts, np.float64)
    totals = np.minimum(counts, np.sqrt(counts * np.median(counts)))
    if len(counts) > 1:
        totals = np.minimum(totals, np.maximum(totals.sum() - totals, _MIN_WEIGHT_LIMIT))
    return (totals / counts).tolist()


def _index_recording(path: str) -> RecordingIndex:
    windows, digests, speech_sample_count = WindowIterator(Recording(path)), [], 0
    try:
        for window in windows:
            digests.append(compute_window_digest(standardize_window(window.samples)))
            speech_sample_count += len(window.samples) - window.overlap
    except InvalidAudioError as error:
        if error.verdict not in _SKIPPED_VERDICTS:
            raise
        return RecordingIndex(seconds=windows.sample_count / SAMPLE_RATE, skip_reason=error.verdict)
    if windows.report.lost_seconds:
        logger.warning("%r has %.2f s of corrupt packets, which were skipped.", path, windows.report.lost_seconds)
    return RecordingIndex(tuple(digests), speech_sample_count / SAMPLE_RATE, windows.sample_count / SAMPLE_RATE)
