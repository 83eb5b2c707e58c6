"""The unit of training and of the cache: one window of a clip, or a degraded copy of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rf_prompt_peft.audio import WINDOW_SAMPLES, Recording, read_audio
from rf_prompt_peft.audio.augmentation import Augmentation
from rf_prompt_peft.audio.windows import Window, WindowIterator
from rf_prompt_peft.data import Clip
from rf_prompt_peft.errors import DatasetError


@dataclass(frozen=True, slots=True)
class WindowExample(Clip):
    """A plain `Clip` stands for the example with these defaults: the paper's first window."""

    # The index among the recording's speech windows, and that window's digest.
    window_index: int | None = None
    window_digest: str | None = None
    # 0 is the original.
    copy_index: int = 0
    weight: float = 1.0


def to_example(clip: Clip) -> WindowExample:
    if isinstance(clip, WindowExample):
        return clip
    return WindowExample(clip.utt_id, clip.path, clip.label, clip.dataset, clip.generator)


def add_degraded_copies(clips: Sequence[Clip], augmentation: Augmentation) -> list[Clip]:
    """Follow each clip with its copies."""
    examples: list[Clip] = []
    for clip in clips:
        original, indices = to_example(clip), range(1, augmentation.copy_count + 1)
        weight = original.weight * augmentation.copy_weight
        examples += [clip, *(replace(original, copy_index=index, weight=weight) for index in indices)]
    return examples


def group_by_recording(clips: Sequence[Clip]) -> list[Clip]:
    """Return the distinct examples with each recording's together, the order in which `WindowReader` is linear."""
    groups: dict[str, list[Clip]] = {}
    for clip in dict.fromkeys(clips):
        groups.setdefault(clip.path, []).append(clip)
    return [clip for group in groups.values() for clip in group]


def average_by_recording(clips: Sequence[Clip], scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each recording's mean score and its label, ignoring degraded copies."""
    groups: dict[tuple[int, str, str], list[float]] = {}
    for clip, score in zip(clips, scores.tolist(), strict=True):
        if not to_example(clip).copy_index:
            groups.setdefault((clip.label, clip.dataset, clip.utt_id), []).append(score)
    return np.array([np.mean(group) for group in groups.values()], scores.dtype), np.array([key[0] for key in groups])


class WindowReader:
    """Reads examples' original samples. It keeps its position, so reading a recording in order decodes it once."""

    def __init__(self) -> None:
        self._path, self._index = "", -1
        self._windows: Iterator[Window] = iter(())
        self._window: Window | None = None

    def read_samples(self, example: WindowExample) -> np.ndarray:
        if example.window_index is None:
            return read_audio(example.path, WINDOW_SAMPLES)
        if example.path != self._path or example.window_index < self._index:
            self._path, self._index, self._windows = example.path, -1, iter(WindowIterator(Recording(example.path)))
        while self._index < example.window_index:
            self._index, self._window = self._index + 1, next(self._windows, None)
        if self._window is None:
            raise DatasetError(f"{example.path} has changed since the command started. Run the command again.")
        return self._window.samples
