"""Streaming decoding of files, bytes and arrays to float32 at 16 kHz."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np
import soxr

from rf_prompt_peft.audio.decoders import decode_recording, exceeds_duration, truncate_blocks
from rf_prompt_peft.audio.limits import enforce_limits
from rf_prompt_peft.audio.recording import Block, Recording
from rf_prompt_peft.errors import InvalidAudioError

SAMPLE_RATE = 16_000
# Extra samples to decode, so that the resampler's edge falls outside the window.
_RESAMPLER_MARGIN = 1_600
_OUTPUT_BLOCK_FRAMES = 2**15
# Decoding stops early when the lost audio exceeds the decoded audio by this much.
_MAX_EXCESS_LOST_SECONDS = 600


@dataclass
class DecodingReport:
    """Updated during decoding. `lost_seconds` is the duration of the undecodable audio that silence replaced."""

    lost_seconds: float = 0.0


def stream_channels(recording: Recording, report: DecodingReport | None = None) -> Iterator[np.ndarray]:
    """Yield a recording as float32 blocks of (frame, channel) at 16 kHz. All but the last are 2.048 s long.

    The channel count is that of the start. A later part with another count is mixed, and copied to each channel.

    Raises:
        InvalidAudioError: The recording is undecodable, exceeds a limit or, at its end, proves to be mostly damaged.
    """
    blocks = _match_channels(_read_blocks(recording, math.inf, report))
    return _regroup_frames(_resample_blocks(recording.name, blocks))


def stream_audio(
    recording: Recording, max_samples: int | None = None, report: DecodingReport | None = None
) -> Iterator[np.ndarray]:
    """Yield a recording as blocks of mono float32 at 16 kHz. `max_samples` truncates it."""
    seconds = math.inf if max_samples is None else (max_samples + _RESAMPLER_MARGIN) / SAMPLE_RATE
    blocks = _match_channels(_read_blocks(recording, seconds, report), channel_count=1)
    for frames in _resample_blocks(recording.name, blocks):
        samples = frames[:max_samples, 0]
        if max_samples is not None:
            max_samples -= len(samples)
        yield samples


def read_audio(path: str | os.PathLike[str], max_samples: int | None = None) -> np.ndarray:
    """Return the recording at `path`, or its first `max_samples`, as mono float32 at 16 kHz."""
    samples = np.concatenate([np.empty(0, np.float32), *stream_audio(Recording(str(path)), max_samples)])
    if not samples.size:
        raise InvalidAudioError(f"{path} holds no audio. Export it again.", "too short")
    return samples


def _read_blocks(recording: Recording, seconds: float, report: DecodingReport | None) -> Iterator[Block]:
    """Yield the first `seconds` within the limits, and raise if more than half of them are lost."""
    blocks = decode_recording(recording, seconds)
    blocks = enforce_limits(recording, blocks, seconds, partial(exceeds_duration, recording))
    decoded_seconds = lost_seconds = 0.0
    for block in truncate_blocks(blocks, seconds):
        if block.is_lost:
            lost_seconds += len(block.frames) / block.rate
        else:
            decoded_seconds += len(block.frames) / block.rate
        if report is not None:
            report.lost_seconds = lost_seconds
        if lost_seconds > decoded_seconds + _MAX_EXCESS_LOST_SECONDS:
            break
        yield block
    if lost_seconds > decoded_seconds:
        raise InvalidAudioError(
            f"{recording.name} is mostly damaged: {lost_seconds:.1f} s of the {lost_seconds + decoded_seconds:.1f} s "
            "that were read cannot be decoded. Copy or export it again from its source."
        )


def _match_channels(blocks: Iterable[Block], channel_count: int | None = None) -> Iterator[Block]:
    """Give each block `channel_count` channels, by default those of the first block."""
    for block in blocks:
        channel_count = channel_count or block.frames.shape[1]
        if block.frames.shape[1] != channel_count:
            with np.errstate(invalid="ignore", over="ignore"):
                mono = block.frames.mean(axis=1, keepdims=True)
            block = block._replace(frames=mono if channel_count == 1 else mono.repeat(channel_count, axis=1))
        yield block


def _resample_blocks(name: str, blocks: Iterable[Block]) -> Iterator[np.ndarray]:
    # A broadcast or concatenated files may change the sample rate.
    for rate, part in groupby(blocks, key=lambda block: block.rate):
        for frames in _resample_frames((block.frames for block in part), rate):
            if not np.isfinite(frames).all():
                raise InvalidAudioError(
                    f"{name} holds samples that are not finite numbers. Export it again.", "not finite"
                )
            yield frames


def _resample_frames(blocks: Iterator[np.ndarray], rate: float) -> Iterator[np.ndarray]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    first = next(blocks)
    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, num_channels=first.shape[1])
    yield from map(resampler.resample_chunk, chain([first], blocks))
    yield resampler.resample_chunk(first[:0], last=True)


def _regroup_frames(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    pending, frame_count = [], 0
    for frames in blocks:
        pending.append(frames)
        frame_count += len(frames)
        if frame_count >= _OUTPUT_BLOCK_FRAMES:
            boundaries = range(_OUTPUT_BLOCK_FRAMES, frame_count + 1, _OUTPUT_BLOCK_FRAMES)
            *complete, remainder = np.split(np.concatenate(pending), boundaries)
            pending, frame_count = [remainder], len(remainder)
            yield from complete
    if frame_count:
        yield np.concatenate(pending)
