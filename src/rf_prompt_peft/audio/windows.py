"""The window iterator that training and scoring share."""

import os
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np

from rf_prompt_peft.audio.channels import compute_channel_mixes
from rf_prompt_peft.audio.decoding import SAMPLE_RATE, DecodingReport, read_audio, stream_audio, stream_channels
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.audio.voice_activity import SpeechFilter
from rf_prompt_peft.errors import InvalidAudioError

WINDOW_SAMPLES = 64_600
MIN_SAMPLES = SAMPLE_RATE // 2
SILENCE_DBFS = -70
_NO_SAMPLES = np.empty(0, np.float32)


class Window(NamedTuple):
    # At most WINDOW_SAMPLES, not yet standardized.
    samples: np.ndarray
    # The index of each sample in the recording. They jump where non-speech was removed.
    positions: np.ndarray
    # The number of leading samples that the previous window has too.
    overlap: int = 0
    # The channels that were mixed into it, counted from 1. Empty for a mono recording or a first window.
    channels: tuple[int, ...] = ()


class WindowIterator:
    """Iterates over a recording's windows in constant memory.

    The windows are the speech of each distinct signal among the channels or, with `first_window`, the paper's: the
    start of the channels' mean. Iteration raises `InvalidAudioError` if the recording has none.
    """

    def __init__(self, recording: Recording, first_window: bool = False) -> None:
        self.recording, self.first_window = recording, first_window
        self.report = DecodingReport()
        # The number of samples per channel decoded so far.
        self.sample_count = 0
        self._is_audible = self._is_cancelled = False

    def __iter__(self) -> Iterator[Window]:
        window_count, name = 0, self.recording.name
        for window in self._read_first_window() if self.first_window else self._read_speech_windows():
            window_count += 1
            yield window
        if self.sample_count < MIN_SAMPLES:
            seconds, min_seconds = self.sample_count / SAMPLE_RATE, MIN_SAMPLES / SAMPLE_RATE
            raise InvalidAudioError(f"{name} is {seconds:.3f} s long. Give at least {min_seconds} s.", "too short")
        if not self._is_audible:
            subject = f"The first window of {name}" if self.first_window else name
            raise InvalidAudioError(f"{subject} never rises above {SILENCE_DBFS} dBFS. Check the recording.", "silent")
        if not window_count:
            raise InvalidAudioError(f"No speech was detected in {name}. Only speech can be classified.", "no speech")

    def cancel(self) -> None:
        """Make an iteration on another thread end after its current block, as if the recording ended there."""
        self._is_cancelled = True

    def _read_blocks(self, report: DecodingReport | None = None) -> Iterator[np.ndarray]:
        return takewhile(lambda _: not self._is_cancelled, stream_channels(self.recording, report))

    def _read_first_window(self) -> Iterator[Window]:
        samples = np.concatenate([_NO_SAMPLES, *stream_audio(self.recording, WINDOW_SAMPLES, self.report)])
        self.sample_count, self._is_audible = len(samples), not is_short_or_silent(samples)
        if self._is_audible:
            yield Window(samples, np.arange(len(samples)))

    def _read_speech_windows(self) -> Iterator[Window]:
        blocks = self._read_blocks(self.report)
        if (first_block := next(blocks, None)) is None:
            return
        channel_count = first_block.shape[1]
        # Channels can differ late in a recording, so a separate pass groups them. A pipe's stay apart.
        mixes = np.eye(channel_count, dtype=np.float32)
        if channel_count > 1 and self.recording.is_rereadable():
            mixes = compute_channel_mixes(self._read_blocks(), channel_count)
        splitters = [WindowSplitter(tuple((mix.nonzero()[0] + 1).tolist()) * (channel_count > 1)) for mix in mixes]
        filters = [SpeechFilter() for _ in mixes]
        for block in chain([first_block], blocks):
            self.sample_count += len(block)
            for samples, speech_filter, splitter in zip(mixes @ block.T, filters, splitters, strict=True):
                self._is_audible = self._is_audible or not is_silent(samples)
                yield from splitter.push(*speech_filter.push(samples))
        for speech_filter, splitter in zip(filters, splitters, strict=True):
            yield from splitter.push(*speech_filter.push(_NO_SAMPLES, is_last=True), is_last=True)


class WindowSplitter:
    """Splits a stream of samples into consecutive windows, and drops silent ones."""

    def __init__(self, channels: tuple[int, ...] = ()) -> None:
        # The previous window, as `overlap`, followed by the samples that are in no window yet.
        self._buffer = Window(_NO_SAMPLES, np.empty(0, np.int64), 0, channels)

    def push(self, samples: np.ndarray, positions: np.ndarray, is_last: bool = False) -> list[Window]:
        """Return the completed windows. A last remainder of at least `MIN_SAMPLES` overlaps the previous window."""
        previous_samples, previous_positions, start, channels = self._buffer
        samples, positions = (
            np.concatenate([previous_samples, samples]),
            np.concatenate([previous_positions, positions]),
        )
        windows = []
        while len(samples) - start >= ((MIN_SAMPLES if start else 1) if is_last else WINDOW_SAMPLES):
            end = min(start + WINDOW_SAMPLES, len(samples))
            first = max(end - WINDOW_SAMPLES, 0)
            windows.append(Window(samples[first:end], positions[first:end], start - first, channels))
            start = end
        first = max(start - WINDOW_SAMPLES, 0)
        self._buffer = Window(samples[first:], positions[first:], start - first, channels)
        return [window for window in windows if not is_silent(window.samples)]


def read_window(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a recording's first window, as the paper does.

    Args:
        path: An audio or video file.

    Returns:
        64,600 float32 samples at 16 kHz, with zero mean and unit variance. A shorter recording is repeated.

    Raises:
        InvalidAudioError: The file is missing, undecodable or empty.
    """
    return standardize_window(read_audio(path, WINDOW_SAMPLES))


def standardize_window(samples: np.ndarray) -> np.ndarray:
    """Truncate or repeat 16 kHz `samples` to `WINDOW_SAMPLES`, and scale them to zero mean and unit variance."""
    window = np.resize(samples[:WINDOW_SAMPLES], WINDOW_SAMPLES).astype(np.float64)
    return ((window - window.mean()) / np.sqrt(window.var(ddof=1) + 1e-7)).astype(np.float32)


def is_silent(samples: np.ndarray) -> bool:
    """Compare the peak-to-peak amplitude with `SILENCE_DBFS`, so that a DC offset counts as silence."""
    return not len(samples) or float(samples.max()) - float(samples.min()) <= 2 * 10 ** (SILENCE_DBFS / 20)


def is_short_or_silent(samples: np.ndarray) -> bool:
    return len(samples) < MIN_SAMPLES or is_silent(samples)
