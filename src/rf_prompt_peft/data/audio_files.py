"""Content-addressed files for audio that is held in memory or embedded in a dataset."""

import hashlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from rf_prompt_peft.audio import Recording
from rf_prompt_peft.audio.discovery import AUDIO_SUFFIXES
from rf_prompt_peft.audio.inputs import iterate_recordings
from rf_prompt_peft.errors import InvalidAudioError
from rf_prompt_peft.utils.atomic_io import replace_file

_MAX_ARRAY_CHANNELS = 8


def materialize_audio(audio: Any, directory: str | os.PathLike[str]) -> list[str]:
    """Return a file path for each recording, writing those that are not yet files.

    Args:
        audio: The audio column of a `datasets` dataset, or an iterable of paths, file contents, and mappings with
            `bytes` and `path` or with `array` and `sampling_rate`. A directory stands for its audio files.
        directory: The directory for new files. Each is named by the digest of its content, and is written once and
            atomically.

    Returns:
        The paths in input order. Those given in `audio` are unchanged.

    Raises:
        InvalidArgumentError: An item has an unsupported type, or an array has no sampling rate.
        InvalidAudioError: An array is not one recording, or a directory holds no audio.
        OutputError: The disk is full.
    """
    paths = []
    for recording in iterate_recordings(audio):
        if not isinstance(recording, Recording):
            raise recording.error
        paths.append(recording.name if recording.content is None else _write_recording(recording, Path(directory)))
    return paths


def _write_recording(recording: Recording, directory: Path) -> str:
    if isinstance(recording.content, bytes):
        content, suffix = recording.content, Path(recording.name).suffix.lower()
    else:
        content, suffix = _encode_wav(recording), ".wav"
    name = hashlib.sha256(content).hexdigest()[:32] + (suffix if suffix in AUDIO_SUFFIXES else "")
    path = directory.expanduser().absolute() / name[:2] / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # The processes of a distributed run write the same files.
        with FileLock(path.parent / ".lock"):
            if not path.exists():
                replace_file(path, content)
    return str(path)


def _encode_wav(recording: Recording) -> bytes:
    # libsndfile would store a timestamp in a float WAV file, which changes its digest.
    from scipy.io import wavfile

    samples = np.atleast_2d(recording.content)
    if samples.ndim > 2 or samples.dtype.kind not in "iuf" or not 0 < min(samples.shape) <= _MAX_ARRAY_CHANNELS:
        raise InvalidAudioError(
            f"{recording.name} is an array of {samples.dtype} with shape {np.shape(recording.content)}. Pass one "
            f"recording of up to {_MAX_ARRAY_CHANNELS} channels per item."
        )
    if samples.dtype not in (np.uint8, np.int16, np.int32):
        # Python integers are taken as 16-bit PCM.
        samples = samples.astype(np.float32) / (1 if samples.dtype.kind == "f" else 2**15)
    buffer = io.BytesIO()
    wavfile.write(buffer, round(recording.rate or 0), samples.T if len(samples) < samples.shape[1] else samples)
    return buffer.getvalue()
