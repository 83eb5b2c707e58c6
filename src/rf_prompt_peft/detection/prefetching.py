"""Decoding and speech detection on worker threads, concurrently with the model."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from typing import Any

from rf_prompt_peft.audio.decoding import SAMPLE_RATE
from rf_prompt_peft.audio.inputs import InvalidDirectory, iterate_recordings
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.audio.windows import Window, WindowIterator, standardize_window
from rf_prompt_peft.errors import InvalidAudioError

# Each prefetched recording keeps up to two file descriptors open.
_MAX_PREFETCHED_RECORDINGS = 64
# The number of windows read from a recording before it is consumed. A short clip is read completely.
_INITIAL_WINDOW_COUNT = 3
_MAX_THREADS, _WINDOWS_PER_THREAD = 8, 4


class PrefetchingReader:
    """Iterates over a recording's standardized windows, and reads the next `chunk_size` of them on `executor`.

    `seconds`, `lost_seconds` and `error` are set when the iteration ends. Each task reads one chunk and returns, so
    no thread waits for a consumer that has stopped.
    """

    def __init__(
        self, recording: Recording | InvalidDirectory, first_window: bool, executor: Executor, chunk_size: int
    ) -> None:
        self.name, self.seconds, self.lost_seconds = recording.name, 0.0, 0.0
        self.error = recording.error if isinstance(recording, InvalidDirectory) else None
        self._source = WindowIterator(recording, first_window) if isinstance(recording, Recording) else None
        self._windows, self._executor, self._chunk_size = self._read_windows(), executor, chunk_size
        # Opening a pipe blocks until it has a writer, so it is read by the consumer, in order.
        is_prefetchable = isinstance(recording, Recording) and recording.is_rereadable()
        self._chunk = executor.submit(self._read_chunk, _INITIAL_WINDOW_COUNT) if is_prefetchable else None

    def __iter__(self) -> Iterator[Window]:
        if self._chunk is None:
            yield from self._windows
        while self._chunk is not None:
            windows, is_last = self._chunk.result()
            self._chunk = None if is_last else self._executor.submit(self._read_chunk, self._chunk_size)
            yield from windows

    def cancel(self) -> None:
        if self._source:
            self._source.cancel()

    def _read_chunk(self, window_count: int) -> tuple[list[Window], bool]:
        windows = list(islice(self._windows, window_count))
        return windows, len(windows) < window_count

    def _read_windows(self) -> Iterator[Window]:
        if source := self._source:
            try:
                for window in source:
                    yield window._replace(samples=standardize_window(window.samples))
            except InvalidAudioError as error:
                # The traceback would keep the recording's content in a reference cycle.
                self.error = InvalidAudioError(str(error), error.verdict)
            self.seconds, self.lost_seconds = source.sample_count / SAMPLE_RATE, source.report.lost_seconds


def prefetch_recordings(
    audio: Any, sampling_rate: float | None, first_window: bool, batch_size: int
) -> Generator[PrefetchingReader, None, None]:
    """Yield a reader for each recording in `audio`, after starting those of the next `batch_size` recordings.

    `audio` is iterated on the calling thread. An iterable without `__getitem__` is advanced only after the previous
    reader was consumed, because it may block, or reuse a buffer or a file.
    """
    # `Sized` would also match lazy wrappers, such as tqdm.
    is_lazy = isinstance(audio, Iterable) and not hasattr(audio, "__getitem__")
    prefetch_count = 0 if is_lazy else min(batch_size, _MAX_PREFETCHED_RECORDINGS)
    thread_count = min(math.ceil(batch_size / _WINDOWS_PER_THREAD), os.cpu_count() or 1, _MAX_THREADS)
    executor = ThreadPoolExecutor(thread_count, "rf-prompt-decoder")
    readers: deque[PrefetchingReader] = deque()
    try:
        for recording in iterate_recordings(audio, sampling_rate):
            readers.append(PrefetchingReader(recording, first_window, executor, batch_size))
            if len(readers) > prefetch_count:
                yield readers[0]
                readers.popleft()
        while readers:
            yield readers[0]
            readers.popleft()
    finally:
        for reader in readers:
            reader.cancel()
        executor.shutdown(wait=False, cancel_futures=True)
