"""`Detector`: batches the windows of many recordings, and aggregates their scores into verdicts."""

import contextlib
import copy
import logging
import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import torch

from rf_prompt_peft.adapter.model import AdaptedModel
from rf_prompt_peft.adapter.scoring import CalibratedScorer
from rf_prompt_peft.adapter.speed import speed_up
from rf_prompt_peft.audio.windows import Window
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.checkpoint.saving import save_detector
from rf_prompt_peft.detection.aggregation import (
    ScoredWindow,
    aggregate_window_scores,
    find_closest_generator,
    find_suspect_segments,
)
from rf_prompt_peft.detection.prefetching import prefetch_recordings
from rf_prompt_peft.detection.result import Result, Segment
from rf_prompt_peft.errors import InvalidArgumentError, InvalidAudioError
from rf_prompt_peft.hub import Destination, push_detectors
from rf_prompt_peft.utils.devices import choose_batch_size
from rf_prompt_peft.utils.hardware import Precision
from rf_prompt_peft.utils.text import get_first_line

if TYPE_CHECKING:
    from rf_prompt_peft.detection.pipeline import DetectionPipeline

logger = logging.getLogger(__name__)


class WindowScorer(Protocol):
    """The model behind a `Detector`."""

    @property
    def generator_names(self) -> Sequence[str]: ...

    def score_windows(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map standardized `windows`, (batch, sample), to log-odds of real and to (batch, generator) scores."""


@dataclass
class _RecordingState:
    name: str
    seconds: float = 0.0
    lost_seconds: float = 0.0
    # For each signal, by the channels that it was mixed from.
    windows: dict[tuple[int, ...], list[ScoredWindow]] = field(default_factory=dict)
    error: InvalidAudioError | None = None


class Detector:
    """Classifies recordings as real or fake. It keeps no state between calls, so threads can share one.

    Args:
        scorer: Scores batches of windows. `CalibratedScorer(model)` wraps an adapted model.
        threshold: A score above it gives the verdict `real`.
        batch_size: The number of windows in one forward pass. Default: 4, or up to 64 on a CUDA device.
    """

    def __init__(self, scorer: WindowScorer, threshold: float = 0.0, batch_size: int | None = None) -> None:
        if batch_size is None:
            device = scorer.model.layer.device if isinstance(scorer, CalibratedScorer) else torch.device("cpu")
            batch_size = choose_batch_size(device)
        if batch_size < 1:
            raise InvalidArgumentError(f"`batch_size` is {batch_size}; it must be at least 1.")
        self.scorer, self.threshold, self.batch_size = scorer, threshold, batch_size
        # The files that `from_pretrained` loaded.
        self._source: DetectorCheckpoint | None = None

    @property
    def model(self) -> AdaptedModel:
        """The `PeftModel` behind the scorer."""
        if not isinstance(self.scorer, CalibratedScorer):
            raise AttributeError(f"This detector's scorer, {type(self.scorer).__name__}, has no PeftModel.")
        return self.scorer.model

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        precision: Precision = "auto",
        device: str | torch.device | None = None,
        backbone: str | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """Load a detector.

        Args:
            name: An adapter directory or a Hub id. Default: `pretrained`, the detector that ships in the package.
            revision: A Hub revision, such as `task-2`.
            precision: The dtype of matrix products. `auto` is bfloat16 where the hardware supports it natively.
                On other x86 CPUs it is int8 for a memory, and float32 for a detector with a head.
            device: Default: `cuda` if available, otherwise `cpu`.
            backbone: The backbone's directory or Hub id, if it differs from the one in the adapter's config.
            batch_size: The number of windows in one forward pass. Default: 4, or up to 64 on a CUDA device.

        Returns:
            A detector in eval mode, optimized for the device.

        Raises:
            CheckpointError: The adapter is corrupt, or does not match the backbone.
            HubError: A download failed.
            InvalidArgumentError: The device or the precision is unavailable.
        """
        checkpoint = DetectorCheckpoint.resolve(name, revision)
        model = checkpoint.load_model(backbone)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            model.to(device)
        except (RuntimeError, AssertionError) as error:
            raise InvalidArgumentError(
                f"The device {device} cannot be used ({get_first_line(error)}). Choose another `device`, such as cpu."
            ) from error
        scorer = CalibratedScorer(model).eval()
        speed_up(model, precision)
        detector = cls(scorer, model.layer.config.threshold, batch_size)
        detector._source = replace(checkpoint, directory=checkpoint.directory.absolute())
        return detector

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Save the detector with its threshold, and with its history and method state if it was loaded with them.

        Args:
            directory: A new or empty directory, or one that holds this detector, whose threshold is then updated.

        Raises:
            OutputError: `directory` holds other files.
            InvalidArgumentError: The threshold is not finite.
            HubError: The detector is from the Hub, and downloading its history or method state failed.
        """
        save_detector(self.model, self.threshold, self._source, Path(directory).expanduser())

    def push_to_hub(
        self,
        repo_id: str,
        *,
        public: bool = False,
        with_state: bool = False,
        token: str | None = None,
        license: str | None = None,
    ) -> str:
        """Publish the detector with its threshold, as `rf-prompt push` does.

        If the repository has this detector already, the threshold is set on its main branch. Tags keep theirs.

        Args:
            repo_id: The repository, such as `user/detector`.
            public: Make the repository public. The default is private.
            with_state: Upload the method's state to a public repository too. It can reveal the training clips.
            token: A Hub token. The default is the one that `hf auth login` saved.
            license: The card's license identifier, such as `mit`. The default is the repository's, or else `unknown`.

        Returns:
            The repository's full id.

        Raises:
            HubError: A request failed, or the repository has another model or another visibility.
        """
        destination = Destination(repo_id, public, with_state=with_state, token=token, license=license)
        with tempfile.TemporaryDirectory() as directory:
            self.save_pretrained(Path(directory, "detector"))
            return push_detectors([Path(directory, "detector")], destination, overwrite_threshold=True)

    def score(self, audio: Any, *, sampling_rate: float | None = None, first_window: bool = False) -> list[Result]:
        """Score recordings.

        Args:
            audio: A file, a directory, a file's bytes, an array, an `(array, rate)` pair or a `datasets` audio value;
                or any iterable of these, such as a dataset's audio column.
            sampling_rate: The sample rate of arrays that come without one.
            first_window: Score only the first 4.04 seconds of the channels' mean, without speech detection, as the
                paper does.

        Returns:
            One result per recording, in order. A recording that cannot be scored has a `reason` and no score.

        Raises:
            InvalidArgumentError: An item has an unsupported type, or is an array that lacks a sample rate or could
                be a batch.
        """
        return list(self.stream(audio, sampling_rate=sampling_rate, first_window=first_window))

    def stream(
        self,
        audio: Any,
        *,
        sampling_rate: float | None = None,
        first_window: bool = False,
        on_window: Callable[[], object] = lambda: None,
    ) -> Iterator[Result]:
        """Score recordings lazily. Worker threads decode the next windows while the model runs.

        Args:
            audio: As in `score`.
            sampling_rate: As in `score`.
            first_window: As in `score`.
            on_window: Called for each window that is read, for a progress display.

        Yields:
            Each recording's result, in order, as soon as it is complete.
        """
        pending: deque[_RecordingState] = deque()
        batch: list[tuple[_RecordingState, Window]] = []
        with contextlib.closing(prefetch_recordings(audio, sampling_rate, first_window, self.batch_size)) as readers:
            for reader in readers:
                pending.append(state := _RecordingState(reader.name))
                for window in reader:
                    on_window()
                    batch.append((state, window))
                    if len(batch) == self.batch_size:
                        self._flush_batch(batch)
                        while pending[0] is not state:
                            yield self._build_result(pending.popleft())
                state.seconds, state.lost_seconds, state.error = reader.seconds, reader.lost_seconds, reader.error
                while pending and not batch:
                    yield self._build_result(pending.popleft())
        self._flush_batch(batch)
        yield from map(self._build_result, pending)

    def with_false_alarm_rate(self, rate: float, real_audio: Any, **options: Any) -> Self:
        """Fit the threshold on real recordings. Scores do not change.

        Args:
            rate: The maximum expected fraction of real recordings that get the verdict `fake`.
            real_audio: A sample of real recordings, in any form that `score` accepts.
            options: The options of `stream`.

        Returns:
            A detector that shares this one's model and has the fitted threshold.

        Raises:
            InvalidArgumentError: `rate` is outside (0, 1), or there are fewer than 1 / `rate` - 1 recordings.
            InvalidAudioError: A recording gets no score for another reason than `no speech`.
        """
        if not 0 < rate < 1:
            raise InvalidArgumentError(f"The false-alarm rate is {rate}. Pass a fraction between 0 and 1, like 0.05.")
        scores = []
        for result in self.stream(real_audio, **options):
            if result.score is not None:
                scores.append(result.score)
            elif result.verdict == "no speech":
                logger.warning("Skipped %r: no speech.", result.path)
            else:
                raise InvalidAudioError(f"The threshold needs a score for every real recording, but {result.reason}")
        # Conformal quantile: a new real score is equally likely to fall into each of the n + 1 intervals.
        rank = math.floor(rate * (len(scores) + 1) + 1e-9)
        if not rank:
            raise InvalidArgumentError(
                f"A false-alarm rate of {rate} needs at least {math.ceil(1 / rate) - 1} real recordings, and there "
                f"are {len(scores)}. Pass more recordings, or a higher rate."
            )
        detector = copy.copy(self)
        detector.threshold = float(np.nextafter(np.float32(sorted(scores)[:rank][-1]), np.float32(-np.inf)))
        return detector

    def pipeline(self, **options: Any) -> "DetectionPipeline":
        """Return this detector as a transformers audio-classification pipeline, constructed with `options`."""
        from rf_prompt_peft.detection.pipeline import DetectionPipeline

        return DetectionPipeline(self.model, threshold=self.threshold, **options)

    def _flush_batch(self, batch: list[tuple[_RecordingState, Window]]) -> None:
        """Score the batch, append each score to its recording's state, and clear the batch."""
        if batch:
            outputs = self.scorer.score_windows(np.stack([window.samples for _, window in batch]))
            for (state, window), score, generator_scores in zip(batch, *outputs, strict=True):
                scored_window = ScoredWindow.from_window(window, float(score), generator_scores)
                state.windows.setdefault(window.channels, []).append(scored_window)
            batch.clear()

    def _build_result(self, state: _RecordingState) -> Result:
        if state.error:
            seconds = state.seconds if state.error.verdict in ("no speech", "silent") else None
            reason, lost_seconds = str(state.error), state.lost_seconds
            return Result(state.name, state.error.verdict, seconds=seconds, reason=reason, lost_seconds=lost_seconds)
        if not all(math.isfinite(window.score) for windows in state.windows.values() for window in windows):
            return Result(state.name, "not finite", reason=f"{state.name} got no finite score. Try float32.")
        score, channels = min((aggregate_window_scores(windows), key) for key, windows in state.windows.items())
        score, windows = float(np.float32(score)), state.windows[channels]
        is_real, generator_names = score > self.threshold, self.scorer.generator_names
        return Result(
            state.name,
            "real" if is_real else "fake",
            score,
            state.seconds,
            find_suspect_segments(windows, self.threshold),
            windows=tuple(Segment(float(w.intervals.min()), float(w.intervals.max()), w.score) for w in windows),
            channel=channels[0] if len(channels) == 1 else None,
            lost_seconds=state.lost_seconds,
            closest_generator=None if is_real else find_closest_generator(windows, self.threshold, generator_names),
        )
