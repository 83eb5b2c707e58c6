"""A `WindowScorer` that merges the windows of concurrent callers into shared batches."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from rf_prompt_peft.detection import WindowScorer


class SharedBatchScorer:
    """Runs `scorer` on one thread, in arrival order. Windows accumulate while it is busy, so none waits on a timer."""

    def __init__(self, scorer: WindowScorer, batch_size: int) -> None:
        self.generator_names = scorer.generator_names
        self._scorer, self._batch_size = scorer, batch_size
        self._queue: deque[tuple[np.ndarray, Future]] = deque()
        self._executor = ThreadPoolExecutor(1, "rf-prompt-model")

    def score_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        futures: list[Future] = [Future() for _ in windows]
        self._queue.extend(zip(windows, futures, strict=True))
        self._executor.submit(self._drain_queue)
        scores, generator_scores = zip(*(future.result() for future in futures), strict=True)
        return np.stack(scores), np.stack(generator_scores)

    def close(self) -> None:
        """Score the queued windows, and make later calls raise `RuntimeError`."""
        self._executor.shutdown()

    def _drain_queue(self) -> None:
        while window_count := min(len(self._queue), self._batch_size):
            windows, futures = zip(*(self._queue.popleft() for _ in range(window_count)), strict=True)
            try:
                outputs = list(zip(futures, *self._scorer.score_windows(np.stack(windows)), strict=True))
            except Exception as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for future, *output in outputs:
                    future.set_result(output)
