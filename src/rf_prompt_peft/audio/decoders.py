"""Selection of the one decoder that reads a recording: NumPy, libsndfile or FFmpeg."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import soundfile

from rf_prompt_peft.audio import ffmpeg
from rf_prompt_peft.audio.recording import Block, Recording, convert_to_float, sum_seconds
from rf_prompt_peft.errors import InvalidAudioError

_BLOCK_SAMPLES = 2**17
# The longest prefix that is buffered, so that FFmpeg can restart it if libsndfile fails. It covers a window.
_MAX_PREFIX_SECONDS = 5
# Fewer bytes than this after the last sample are assumed to be a tag.
_TAG_BYTES = 4_096
# The decoders' durations for one stream differ by less than this, through the encoder's padding.
_PADDING_SECONDS = 0.2
# An ID3 tag, or the first byte of a frame's sync word.
_MP3_SIGNATURES = (b"ID3", b"\xff")


def decode_recording(recording: Recording, seconds: float) -> Iterator[Block]:
    """Yield the first `seconds` of a recording or more, at its own sample rate."""
    try:
        if recording.rate is not None:
            yield from _split_array(recording)
        elif not recording.is_rereadable():
            yield from ffmpeg.decode_track(recording)
        elif seconds <= _MAX_PREFIX_SECONDS and (prefix := _read_prefix(recording, seconds)):
            yield from prefix
        elif _read_uncompressed_duration(recording):
            with recording.open_file() as file, _open_sound_file(file) as sound:
                yield from _read_blocks(sound)
        else:
            yield from ffmpeg.decode_track(recording)
    except (OSError, soundfile.LibsndfileError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.error_string
        raise InvalidAudioError(f"{recording.name} cannot be opened ({cause}). Check the path.") from error


def truncate_blocks(blocks: Iterable[Block], seconds: float) -> Iterator[Block]:
    for block in blocks:
        if len(block.frames) >= seconds * block.rate > 0:
            yield block._replace(frames=block.frames[: math.ceil(seconds * block.rate)])
            return
        yield block
        seconds -= len(block.frames) / block.rate


def exceeds_duration(recording: Recording, seconds: float) -> bool:
    """Measure the length from the size or the packets, without decoding. Return false if that is impossible."""
    if recording.rate is not None:
        return max(np.shape(recording.content)) > seconds * recording.rate
    if not recording.is_rereadable():
        return False
    if duration := _read_uncompressed_duration(recording):
        return duration > seconds
    return ffmpeg.exceeds_duration(recording, seconds)


def _split_array(recording: Recording) -> Iterator[Block]:
    samples = np.asarray(recording.content)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "iuf":
        raise InvalidAudioError(
            f"{recording.name} is an array of {samples.dtype} with shape {samples.shape}. "
            "Give numbers, with one axis for time and at most one for channels."
        )
    frames = np.atleast_2d(samples)
    frames = frames.T if len(frames) < frames.shape[1] else frames
    for start in range(0, len(frames) if frames.size else 0, _BLOCK_SAMPLES):
        yield Block(recording.rate or 0, convert_to_float(frames[start : start + _BLOCK_SAMPLES]))


def _read_prefix(recording: Recording, seconds: float) -> list[Block]:
    """Decode the first `seconds` with libsndfile, or return no blocks if it fails or stops early.

    Stored runs record digests of the first window, and FFmpeg's lossy decoders give slightly different samples.
    """
    try:
        with recording.open_file() as file, _open_sound_file(file) as sound:
            prefix = list(truncate_blocks(_read_blocks(sound), seconds))
            has_unread_bytes = sound.format in ("MP3", "OGG") and len(file.read(_TAG_BYTES)) == _TAG_BYTES
    except soundfile.LibsndfileError:
        return []
    # libsndfile stops after the first of several concatenated streams.
    if has_unread_bytes and sum_seconds(prefix) < seconds - _PADDING_SECONDS / 2:
        blocks = truncate_blocks(ffmpeg.decode_track(recording), seconds + _PADDING_SECONDS)
        if sum_seconds(block for block in blocks if not block.is_lost) > sum_seconds(prefix) + _PADDING_SECONDS:
            return []
    return prefix


def _read_uncompressed_duration(recording: Recording) -> float:
    """Return the seconds in a file such as WAV or AIFF, which its size bounds. Return 0 for other files.

    A streamed WAV header with a data size of 0 also gives 0, so that FFmpeg reads the file to its end.
    """
    with recording.open_file() as file:
        # Opening a concatenated MP3 would make libmpg123 print a warning.
        if file.read(3).startswith(_MP3_SIGNATURES):
            return 0
    try:
        with recording.open_file() as file, _open_sound_file(file) as sound:
            return 0 if sound.format in ("FLAC", "MP3", "OGG") else sound.frames / sound.samplerate
    except soundfile.LibsndfileError:
        return 0


class _ForwardOnly(soundfile.SoundFile):
    def seekable(self) -> bool:
        """soundfile would seek after each read, which costs an MP3 decoder its state and leaves a click."""
        return False


def _open_sound_file(file: IO[bytes]) -> soundfile.SoundFile:
    # libsndfile closes a descriptor that it fails on, so it gets its own.
    return _ForwardOnly(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))


def _read_blocks(sound: soundfile.SoundFile) -> Iterator[Block]:
    while len(frames := sound.read(_BLOCK_SAMPLES // sound.channels, dtype="float32", always_2d=True)):
        yield Block(sound.samplerate, frames)
