"""Damaged, padded and unusual files, from decoding to the result."""

import io

import av
import pytest
import soundfile
from detection.signals import ToneScorer
from speech import create_labeled_speech, create_speech

from rf_prompt_peft import Detector


def encode_tracks(container_format, codec, *tracks):
    """Encode `tracks`, and mark the last as the default."""
    with av.open(output := io.BytesIO(), "w", container_format) as container:
        streams = [container.add_stream(codec, rate=16_000, layout="mono") for _ in tracks]
        streams[-1].disposition = av.stream.Disposition.default.value
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            container.mux([*stream.encode(frame), *stream.encode()])
    return output.getvalue()


def encode_with_bad_packet(samples):
    content = bytearray(encode_tracks("mp4", "aac", samples))
    with av.open(io.BytesIO(content)) as container:
        packet = list(container.demux())[20]
    content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    return content


def encode_with_zero_size_header(samples):
    soundfile.write(output := io.BytesIO(), samples, 16_000, format="WAV")
    content = bytearray(output.getvalue())
    content[4:8] = content[40:44] = bytes(4)
    return content


# The encoder of 3 s of samples, the expected seconds, and the expected lost seconds.
FILES = {
    "one_bad_packet.m4a": (encode_with_bad_packet, 3, 1_024 / 16_000),
    "concatenated.mp3": (lambda samples: 2 * encode_tracks("mp3", "libmp3lame", samples), 6, 0),
    "zero_padded.mp3": (lambda samples: encode_tracks("mp3", "libmp3lame", samples) + bytes(8_192), 3, 0),
    "zero_padded.opus": (lambda samples: encode_tracks("ogg", "libopus", samples) + bytes(8_192), 3, 0),
    "zero_size_header.wav": (encode_with_zero_size_header, 3, 0),
    "second_track_is_default.mp4": (lambda samples: encode_tracks("mp4", "aac", create_speech(1, 1), samples), 3, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_file_is_scored_completely_and_quietly(name, tmp_path, capfd):
    encode, seconds, lost_seconds = FILES[name]
    (tmp_path / name).write_bytes(encode(create_labeled_speech(1, 0, seconds=3)))
    capfd.readouterr()
    (result,) = Detector(ToneScorer()).score(tmp_path / name)
    assert result.verdict == "fake" and result.lost_seconds == pytest.approx(lost_seconds)
    assert result.seconds == pytest.approx(seconds, abs=0.25)
    assert result.windows[-1].end == pytest.approx(seconds, abs=0.5) and capfd.readouterr() == ("", "")


def test_voice_memos_are_found_by_suffix(tmp_path):
    content = encode_tracks("mp4", "aac", create_speech(1, 0))
    for suffix in ("m4a", "qta", "3ga"):
        (tmp_path / f"memo.{suffix}").write_bytes(content)
    assert [result.verdict for result in Detector(ToneScorer()).score(tmp_path)] == ["real"] * 3
