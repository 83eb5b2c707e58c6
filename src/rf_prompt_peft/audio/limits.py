"""Limits on a recording's sample rate, channel count and duration."""

from collections.abc import Callable, Iterable, Iterator

from rf_prompt_peft.audio.recording import Block, Recording
from rf_prompt_peft.errors import InvalidAudioError

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 1_000_000
# After this many decoded seconds, the total length is checked before decoding continues.
_LENGTH_CHECK_SECONDS = 30


def enforce_limits(
    recording: Recording, blocks: Iterable[Block], requested_seconds: float, exceeds_duration: Callable[[float], bool]
) -> Iterator[Block]:
    """The duration limit applies only if `requested_seconds` exceeds it."""
    name, max_seconds, seconds = recording.name, recording.max_seconds, 0.0
    for block in blocks:
        rate, frames, _ = block
        if not MIN_SAMPLE_RATE <= rate <= MAX_SAMPLE_RATE:
            raise InvalidAudioError(f"{name} has a sample rate of {rate} Hz. Resample it to 1 kHz to 1 MHz.")
        check_channels(recording, frames.shape[1])
        before, seconds = seconds, seconds + len(frames) / rate
        is_due = before <= _LENGTH_CHECK_SECONDS < seconds
        # Rounded, because the sum's floating-point error would reject a recording exactly at the limit.
        is_too_long = round(seconds, 4) > max_seconds
        if requested_seconds > max_seconds and (is_too_long or (is_due and exceeds_duration(max_seconds))):
            raise create_duration_error(recording)
        yield block


def create_duration_error(recording: Recording) -> InvalidAudioError:
    seconds = recording.max_seconds
    limit = f"{seconds / 3600:g} hours" if seconds > 3600 else f"{seconds:g} s"
    return InvalidAudioError(f"{recording.name} is longer than the limit of {limit}. Split it.", "too long")


def check_channels(recording: Recording, channel_count: int) -> None:
    if channel_count > (limit := recording.max_channels):
        raise InvalidAudioError(
            f"{recording.name} has {channel_count:,} channels, and the limit is {limit:,}. Mix it down."
        )
