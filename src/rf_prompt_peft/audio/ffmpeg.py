"""Decoding with FFmpeg, which replaces undecodable packets with silence of the same duration."""

import contextlib
import io
import mmap
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from rf_prompt_peft.audio import ogg
from rf_prompt_peft.audio.limits import check_channels
from rf_prompt_peft.audio.recording import Block, Recording, convert_to_float, sum_seconds
from rf_prompt_peft.errors import InvalidAudioError

# Bytes per frame of each speech mode. Other frame types mark silence, and FFmpeg's decoders reject them.
_AMR_FRAME_BYTES = {"amrnb": (13, 14, 16, 18, 20, 21, 27, 32), "amrwb": (18, 24, 33, 37, 41, 47, 51, 59, 61)}
_AMR_SID_BYTES = 6
_AMR_FRAMES_PER_SECOND = 50
_TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
# A smaller gap between timestamps is assumed to be rounding.
_MIN_GAP_SECONDS = 0.05
_SILENCE_BLOCK_FRAMES = 4_096

# Decoded audio, or the seconds that were lost.
_Item = Block | float


def decode_track(recording: Recording) -> Iterator[Block]:
    """Yield the default audio track."""
    previous, lost_seconds = None, 0.0
    for item in _decode_items(recording):
        if isinstance(item, Block):
            yield from _create_silence(previous or item, lost_seconds)
            yield item
            previous, lost_seconds = item, 0.0
        else:
            lost_seconds += item
    if previous:
        yield from _create_silence(previous, lost_seconds)
    elif lost_seconds:
        raise _create_decoding_error(recording.name, "every packet is damaged")


def exceeds_duration(recording: Recording, seconds: float) -> bool:
    """Sum the packets' durations, without decoding. Return false if that is impossible."""
    with (
        contextlib.suppress(InvalidAudioError),
        recording.open_file() as file,
        _open_track(file, recording) as track,
    ):
        ticks = int(seconds / track.time_base)
        return any(total > ticks for total in accumulate(p.duration or 0 for p in track.container.demux(track)))
    return False


def _create_silence(template: Block, seconds: float) -> Iterator[Block]:
    for remaining in range(round(seconds * template.rate), 0, -_SILENCE_BLOCK_FRAMES):
        shape = (min(remaining, _SILENCE_BLOCK_FRAMES), template.frames.shape[1])
        yield Block(template.rate, np.zeros(shape, np.float32), is_lost=True)


def _create_decoding_error(name: str, cause: str | None) -> InvalidAudioError:
    return InvalidAudioError(f"{name} cannot be decoded ({cause}). Convert it to WAV or FLAC.")


@contextlib.contextmanager
def _open_track(file: Any, recording: Recording) -> Iterator[Any]:
    import av

    name = recording.name
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidAudioError(f"{name} has no sound track. Give a file with audio.")
            # As in a player: the first default track that has a decoder.
            default = av.stream.Disposition.default
            track = max(container.streams.audio, key=lambda t: (bool(t.codec_context), default in t.disposition))
            if not track.codec_context:
                raise _create_decoding_error(name, "unsupported codec")
            # FFmpeg rejects too many channels without a reason.
            check_channels(recording, track.channels)
            yield track
    except (av.FFmpegError, OSError) as error:
        raise _create_decoding_error(name, error.strerror) from error


def _decode_items(recording: Recording) -> Iterator[_Item]:
    with io.BufferedReader(recording.open_file()) as file:  # type: ignore[type-var]
        for part in ogg.split_chain(file) if file.peek().startswith(ogg.CAPTURE_PATTERN) else [file]:
            with _open_track(part, recording) as track:
                if track.codec_context.name in _AMR_FRAME_BYTES:
                    yield from _decode_amr(track)
                elif track.container.format.name in ("mp3", "aac"):
                    yield from _decode_elementary_stream(track, recording)
                else:
                    yield from _decode_container(track)


def _decode_packet(track: Any, packet: Any) -> list[Block] | None:
    """Return `None` if the packet is damaged."""
    import av

    try:
        frames = track.codec_context.decode(packet)
    except av.FFmpegError:
        return None
    blocks = []
    for frame in frames:
        samples = convert_to_float(frame.to_ndarray())
        samples = samples.T if frame.format.is_planar else samples.reshape(frame.samples, -1)
        blocks.append(Block(frame.sample_rate, samples))
    return blocks


def _decode_container(track: Any) -> Iterator[_Item]:
    """Measure losses by the packets' timestamps."""
    # These demuxers drop damaged data. In other formats a gap may be an edit, unless it follows a damaged packet.
    drops_packets = track.container.format.name in ("ogg", "flac")
    time_base, expected_start = float(track.time_base), None
    for packet in track.container.demux(track):
        start = expected_start if packet.pts is None else packet.pts * time_base
        if start is not None and expected_start is not None and start - expected_start > _MIN_GAP_SECONDS:
            yield start - expected_start
        blocks = _decode_packet(track, packet)
        # A damaged packet without a duration is either a trailing tag or covered by the next gap.
        seconds = max((packet.duration or 0) * time_base, sum_seconds(blocks or []))
        yield from [seconds] if blocks is None else blocks
        expected_start = start + seconds if start is not None and (drops_packets or blocks is None) else None


def _decode_elementary_stream(track: Any, recording: Recording) -> Iterator[_Item]:
    """MP3 and ADTS have no timestamps, so losses are estimated from the byte count and the mean bit rate."""
    decoded_seconds, decoded_bytes, lost_bytes, is_tag = 0.0, 0, 0, False
    for skipped, packet in _demux_elementary_stream(track, recording):
        blocks = _decode_packet(track, packet)
        undecoded = skipped + bytes(packet) if blocks is None else skipped
        content = undecoded.lstrip(b"\0")
        is_tag = is_tag or content.startswith(_TAG_SIGNATURES)
        # Zeros are padding unless a frame follows them.
        if not is_tag and (content or blocks):
            lost_bytes += len(undecoded)
        if blocks:
            decoded_seconds, decoded_bytes = decoded_seconds + sum_seconds(blocks), decoded_bytes + packet.size
            yield lost_bytes * decoded_seconds / max(decoded_bytes, 1)
            yield from blocks
            lost_bytes, is_tag = 0, False
    yield lost_bytes * decoded_seconds / max(decoded_bytes, 1)


def _demux_elementary_stream(track: Any, recording: Recording) -> Iterator[tuple[bytes, Any]]:
    """Yield each packet with the bytes that were skipped before it, which the ADTS demuxer does not report."""
    packets = track.container.demux(track)
    if track.container.format.name != "aac" or not recording.is_rereadable():
        yield from ((b"", packet) for packet in packets)
        return
    with recording.open_file() as file:
        content, end = recording.content or mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
    for packet in packets:
        start = content.find(bytes(packet), end)
        yield content[end : max(start, end)], packet
        end = max(start + packet.size, end)


def _decode_amr(track: Any) -> Iterator[_Item]:
    """Decode frame by frame, because a packet may hold both speech and silence (SID or NO_DATA) frames."""
    import av

    speech_bytes = _AMR_FRAME_BYTES[track.codec_context.name]
    rate = 8_000 if track.codec_context.name == "amrnb" else 16_000
    for packet in track.container.demux(track):
        content = bytes(packet)
        while content:
            frame_type = content[0] >> 3 & 15
            if frame_type < len(speech_bytes):
                size = speech_bytes[frame_type]
                blocks = _decode_packet(track, av.Packet(content[:size]))
                yield from blocks if blocks else [1 / _AMR_FRAMES_PER_SECOND]
            else:
                size = _AMR_SID_BYTES if frame_type == len(speech_bytes) else 1
                yield Block(rate, np.zeros((rate // _AMR_FRAMES_PER_SECOND, 1), np.float32))
            content = content[size:]
