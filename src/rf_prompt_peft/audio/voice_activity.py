"""Streaming voice activity detection with Silero VAD's sequence model."""

import functools
from importlib.metadata import distribution
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# The model reads frames of 32 ms, each with the end of the previous frame.
_FRAME_SAMPLES, _CONTEXT_SAMPLES = 512, 64
# Speech is a run of at least this many frames whose mean probability reaches the threshold.
_MIN_SPEECH_FRAMES, _THRESHOLD = 8, 0.7
# The margin kept on both sides of speech, and the longest pause kept inside it.
_MARGIN_FRAMES, _MAX_PAUSE_FRAMES = 5, 24
# A frame's decision depends on no frame further away than this.
_LOOKAHEAD_FRAMES = _MIN_SPEECH_FRAMES + _MAX_PAUSE_FRAMES
# The model misses very quiet speech, so its input is amplified until the peak so far reaches this level.
_TARGET_PEAK, _MAX_GAIN = 0.25, 300.0
# The model reads chunks of this many frames, each with one gain, so that the caller's block size has no effect.
_CHUNK_FRAMES = 64


class SpeechFilter:
    """Removes non-speech from a stream of mono 16 kHz blocks, with a delay of up to three seconds."""

    def __init__(self) -> None:
        self._state = {name: np.zeros((1, 1, 128), np.float32) for name in ("h", "c")}
        self._peak = 0.0
        # The samples that the model has not read, after the context of their first frame.
        self._unread = np.zeros(_CONTEXT_SAMPLES, np.float32)
        # The undecided samples, and the index of the first in the recording.
        self._pending, self._position = np.empty(0, np.float32), 0
        # The probabilities of the undecided frames, after those of the last decided ones.
        self._probabilities = np.zeros(_LOOKAHEAD_FRAMES, np.float32)

    def push(self, samples: np.ndarray, is_last: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Consume a block. Return the samples newly decided to be speech, and their indices in the recording."""
        self._pending = np.concatenate([self._pending, samples])
        lookahead = np.zeros(_LOOKAHEAD_FRAMES * is_last, np.float32)
        probabilities = np.concatenate([self._probabilities, self._run_model(samples, is_last), lookahead])
        is_speech = find_speech_frames(probabilities)[_LOOKAHEAD_FRAMES:-_LOOKAHEAD_FRAMES]
        self._probabilities = probabilities[len(is_speech) :]
        decided, self._pending = np.split(self._pending, [len(is_speech) * _FRAME_SAMPLES])
        indices = np.flatnonzero(is_speech.repeat(_FRAME_SAMPLES)[: len(decided)])
        start, self._position = self._position, self._position + len(decided)
        return decided[indices], start + indices

    def _run_model(self, samples: np.ndarray, is_last: bool) -> np.ndarray:
        unread = np.concatenate([self._unread, samples])
        if is_last:
            unread = np.pad(unread, (0, -(len(unread) - _CONTEXT_SAMPLES) % _FRAME_SAMPLES))
        frame_count = (len(unread) - _CONTEXT_SAMPLES) // _FRAME_SAMPLES
        if not is_last:
            frame_count -= frame_count % _CHUNK_FRAMES
        self._unread = unread[frame_count * _FRAME_SAMPLES :]
        if not frame_count:
            return np.empty(0, np.float32)
        frames = sliding_window_view(unread, _CONTEXT_SAMPLES + _FRAME_SAMPLES)[::_FRAME_SAMPLES][:frame_count]
        chunks = np.split(frames, range(_CHUNK_FRAMES, frame_count, _CHUNK_FRAMES))
        return np.concatenate([self._predict_chunk(chunk) for chunk in chunks])

    def _predict_chunk(self, frames: np.ndarray) -> np.ndarray:
        frames = frames - frames.mean(axis=1, keepdims=True)
        self._peak = max(self._peak, float(np.abs(frames).max()), _TARGET_PEAK / _MAX_GAIN)
        # Samples beyond full scale, as in a float array of 16-bit values, are attenuated.
        gain = np.clip(1, _TARGET_PEAK / self._peak, 1 / self._peak)
        inputs = {"input": frames * np.float32(gain), **self._state}
        probabilities, self._state["h"], self._state["c"] = _load_model().run(["speech_probs", "hn", "cn"], inputs)
        return probabilities.ravel()


def find_speech_frames(probabilities: np.ndarray) -> np.ndarray:
    """Return the mask of the frames that are speech, a margin of speech, or a short pause within speech."""
    kernel = np.ones(_MIN_SPEECH_FRAMES)
    is_run_start = np.convolve(probabilities, kernel / len(kernel), "valid") >= _THRESHOLD
    is_speech = np.convolve(is_run_start, kernel) > 0
    indices = np.arange(len(is_speech))
    since_speech = indices - np.maximum.accumulate(np.where(is_speech, indices, -np.inf))
    until_speech = np.minimum.accumulate(np.where(is_speech, indices, np.inf)[::-1])[::-1] - indices
    is_margin = np.minimum(since_speech, until_speech) <= _MARGIN_FRAMES
    return is_margin | (since_speech + until_speech <= _MAX_PAUSE_FRAMES)


@functools.cache
def _load_model() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # Importing `silero_vad` would call torch.set_num_threads(1), so only its model file is used.
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
