"""Admission of requests, and scoring of their recordings outside the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

from fastapi import HTTPException

from rf_prompt_peft.audio.decoders import exceeds_duration
from rf_prompt_peft.audio.limits import create_duration_error
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.detection import Detector, Result
from rf_prompt_peft.serving.batching import SharedBatchScorer


class RequestQueue:
    """Scores up to `max_requests` recordings concurrently, each on its own thread, with one shared model."""

    def __init__(self, detector: Detector, max_requests: int) -> None:
        self._scorer = SharedBatchScorer(detector.scorer, detector.batch_size)
        self._detector = Detector(self._scorer, detector.threshold, detector.batch_size)
        self._executor = ThreadPoolExecutor(max_requests, "rf-prompt-request")
        self.max_requests, self.request_count = max_requests, 0

    @contextlib.contextmanager
    def reserve_slot(self) -> Iterator[None]:
        """Count a request for the duration of the block, or raise a 429. Only the event loop's thread calls this."""
        if self.request_count >= self.max_requests:
            message = f"The service is at its limit of {self.max_requests} concurrent requests. Try again shortly."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1

    async def score_recording(self, recording: Recording, disconnection: asyncio.Future) -> Result | None:
        """Return the result, or `None` if `disconnection` completed first, which stops the work at its next window."""
        is_cancelled = threading.Event()
        disconnection.add_done_callback(lambda _: is_cancelled.set())
        try:
            return await asyncio.wrap_future(self._executor.submit(self._compute_result, recording, is_cancelled))
        finally:
            disconnection.cancel()

    def close(self) -> None:
        self._executor.shutdown()
        self._scorer.close()

    def _compute_result(self, recording: Recording, is_cancelled: threading.Event) -> Result | None:
        def check_cancellation() -> None:
            if is_cancelled.is_set():
                raise CancelledError

        # This reads only the packets' durations. Decoding enforces the limit too, in case they are wrong.
        if exceeds_duration(recording, recording.max_seconds):
            error = create_duration_error(recording)
            return Result(recording.name, error.verdict, reason=str(error))
        try:
            (result,) = self._detector.stream([recording], on_window=check_cancellation)
        except CancelledError:
            return None
        return result
