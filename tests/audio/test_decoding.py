import io
import subprocess

import av
import numpy as np
import pytest
import soundfile
import soxr

from rf_prompt_peft import RFPromptError
from rf_prompt_peft.audio import WINDOW_SAMPLES, Recording, read_audio
from rf_prompt_peft.audio.decoding import DecodingReport, stream_audio, stream_channels
from rf_prompt_peft.errors import InvalidAudioError

# The container format and the codec of each suffix.
FORMATS = {
    "m4a": ("mp4", "aac"),
    "mka": ("matroska", "aac"),
    "aac": ("adts", "aac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "ogg": ("ogg", "vorbis"),
    "flac": ("flac", "flac"),
}


def create_chord(rate, seconds=7):
    time = np.arange(seconds * rate) / rate
    return sum(0.1 * np.sin(2 * np.pi * pitch * time) for pitch in (210, 570, 1330)).astype(np.float32)


def mux_frames(container, stream, samples):
    frame = av.AudioFrame.from_ndarray(samples, "fltp", stream.layout.name)
    frame.sample_rate, frame.pts = stream.rate, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def encode_bytes(suffix, seconds=7, rate=16_000, layout="mono"):
    noise = np.random.default_rng(0).normal(0, 0.002, (1 if layout == "mono" else 2, seconds * rate))
    samples, output = create_chord(rate, seconds) + noise.astype(np.float32), io.BytesIO()
    container_format, codec = FORMATS[suffix]
    if codec == "vorbis":
        soundfile.write(output, samples.T, rate, format=container_format)
    else:
        with av.open(output, "w", container_format) as container:
            mux_frames(container, container.add_stream(codec, rate=rate, layout=layout), samples)
    return output.getvalue()


def decode_bytes(content):
    report = DecodingReport()
    return np.concatenate(list(stream_channels(Recording("memo", content), report))), report.lost_seconds


def overwrite_bytes(content, offset, replacement):
    return content[:offset] + replacement + content[offset + len(replacement) :]


def encode_file(path, codec, sample_format, video=False):
    with av.open(str(path), "w") as container:
        if video:
            pictures = container.add_stream("mpeg4", rate=1, width=16, height=16)
        if codec:
            stream = container.add_stream(codec, rate=48_000, layout="stereo")
            frame = av.AudioFrame.from_ndarray(
                np.stack([create_chord(48_000), 0 * create_chord(48_000)]), "fltp", "stereo"
            )
            frame.sample_rate, frame.pts, stream.format = 48_000, 0, sample_format
            container.mux([*stream.encode(frame), *stream.encode()])
        if video:
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            container.mux([*pictures.encode(picture), *pictures.encode()])


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 44_100, "PCM_16", 2),
        ("a.wav", 8_000, "ULAW", 1),
        ("a.wav", 96_000, "DOUBLE", 6),
        ("a.flac", 48_000, "PCM_24", 2),
        ("a.mp3", 44_100, None, 2),
        ("a.ogg", 22_050, "VORBIS", 1),
        ("a.ogg", 48_000, "OPUS", 1),
        ("a.aiff", 16_000, "PCM_S8", 1),
    ],
)
def test_streaming_equals_reading_at_once(tmp_path, name, rate, subtype, channels):
    soundfile.write(tmp_path / name, create_chord(rate)[:, None] * np.linspace(1, 0.5, channels), rate, subtype)
    mono = soundfile.read(tmp_path / name, dtype="float32", always_2d=True)[0].mean(axis=1)
    expected = mono if rate == 16_000 else soxr.resample(mono, rate, 16_000)
    # FFmpeg's lossy decoders differ slightly. The first window is exact, because stored runs record its digest.
    np.testing.assert_allclose(read_audio(tmp_path / name), expected, atol=1e-2 if subtype == "OPUS" else 1e-5)
    np.testing.assert_array_equal(read_audio(tmp_path / name, WINDOW_SAMPLES), expected[:WINDOW_SAMPLES])


@pytest.mark.parametrize(
    ("name", "codec", "sample_format"),
    [("a.m4a", "aac", "fltp"), ("a.mp4", "aac", "fltp"), ("a.webm", "libopus", "flt"), ("a.mka", "pcm_u8", "u8")],
)
def test_containers_and_video_tracks(tmp_path, name, codec, sample_format):
    encode_file(tmp_path / name, codec, sample_format, video=name == "a.mp4")
    samples = read_audio(tmp_path / name)
    assert len(samples) == pytest.approx(7 * 16_000, abs=800)
    spectrum = np.fft.rfft(samples[16_000:32_000]) / 8_000
    assert np.abs(spectrum[[0, 210, 570, 1330]]) == pytest.approx([0, 0.05, 0.05, 0.05], abs=0.01)
    from_bytes = np.concatenate(list(stream_audio(Recording("bytes", (tmp_path / name).read_bytes()))))
    assert np.array_equal(from_bytes, samples)


@pytest.mark.parametrize("rate", [1_000, 16_000, 44_100])
def test_channels_are_streamed_in_blocks_of_equal_length(tmp_path, rate):
    frames = create_chord(rate)[:, None] * np.float32([1, -1, 0.5])
    soundfile.write(tmp_path / "a.wav", frames, rate, "FLOAT")
    for recording in (Recording(str(tmp_path / "a.wav")), Recording("array", frames.T, rate)):
        blocks = list(stream_channels(recording))
        assert [block.shape for block in blocks] == [(32_768, 3)] * 3 + [(13_696, 3)]
        assert recording.is_rereadable() and blocks[0].dtype == np.float32
        np.testing.assert_allclose(np.concatenate(blocks), soxr.resample(frames, rate, 16_000), atol=1e-6)


def test_damaged_packet_is_replaced_with_silence():
    content = encode_bytes("m4a")
    with av.open(io.BytesIO(content)) as container:
        packet = list(container.demux())[60]
    samples, lost_seconds = decode_bytes(overwrite_bytes(content, packet.pos, bytes(packet.size)))
    expected, _ = decode_bytes(content)
    assert lost_seconds == pytest.approx(1_024 / 16_000) and samples.shape == expected.shape
    np.testing.assert_allclose(samples[-16_000:], expected[-16_000:], atol=0.02)


@pytest.mark.parametrize("create_bytes", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "random"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_damaged_region_keeps_the_duration(suffix, create_bytes):
    content = encode_bytes(suffix, seconds=20)
    samples, lost_seconds = decode_bytes(overwrite_bytes(content, len(content) // 3, create_bytes(len(content) // 10)))
    assert len(samples) / 16_000 == pytest.approx(20, abs=0.3)
    assert 1.7 < lost_seconds < 5.5


@pytest.mark.parametrize("suffix", FORMATS)
def test_mostly_damaged_file_raises(suffix):
    content = encode_bytes(suffix, seconds=40)
    with pytest.raises(InvalidAudioError, match=r"memo is mostly damaged: .* s of the .* export it again"):
        decode_bytes(overwrite_bytes(content, len(content) // 10, bytes(len(content) * 7 // 10)))


def test_first_window_of_damaged_flac_reports_the_loss():
    content, report = encode_bytes("flac"), DecodingReport()
    recording = Recording("memo", overwrite_bytes(content, len(content) // 3, bytes(4_000)))
    assert sum(map(len, stream_audio(recording, WINDOW_SAMPLES, report))) == WINDOW_SAMPLES
    assert 0 < report.lost_seconds < 1


@pytest.mark.parametrize(("rate", "layout"), [(16_000, "stereo"), (48_000, "mono")])
@pytest.mark.parametrize("suffix", ["mp3", "aac", "opus", "ogg"])
def test_concatenated_streams_are_read_completely(suffix, rate, layout):
    content = encode_bytes(suffix, 3, layout="stereo") + encode_bytes(suffix, 3, rate, layout)
    samples, lost_seconds = decode_bytes(content)
    assert len(samples) / 16_000 == pytest.approx(6, abs=0.25) and samples.shape[1] == 2 and lost_seconds == 0
    assert sum(map(len, stream_audio(Recording("memo", content), WINDOW_SAMPLES))) == WINDOW_SAMPLES


@pytest.mark.parametrize(
    "trailer",
    [bytes(8_192), bytes(200_000), b"APETAGEX" + np.random.default_rng(0).bytes(30_000)],
    ids=["padding", "long padding", "tag"],
)
@pytest.mark.parametrize("suffix", ["mp3", "aac", "opus", "ogg", "flac"])
def test_trailing_bytes_are_neither_audio_nor_damage(suffix, trailer):
    content = encode_bytes(suffix, seconds=3)
    samples, lost_seconds = decode_bytes(content + trailer)
    assert len(samples) / 16_000 == pytest.approx(3, abs=0.15)
    # PyAV 14 drops the last FLAC frame together with the bytes after it.
    assert lost_seconds <= (0.05 if suffix == "flac" else 0)
    window = np.concatenate(list(stream_audio(Recording("memo", content + trailer), WINDOW_SAMPLES)))
    assert len(window) / 16_000 == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("container_format", [None, "3gp"])
@pytest.mark.parametrize(
    ("header", "speech_bytes", "sid_type"), [(b"#!AMR\n", 13, 8), (b"#!AMR-WB\n", 18, 9)], ids=["nb", "wb"]
)
def test_amr_silence_frames_are_not_damage(header, speech_bytes, sid_type, container_format):
    speech, sid, no_data = b"\x04" + b"\x55" * (speech_bytes - 1), bytes([sid_type << 3 | 4]) + bytes(5), b"\x7c"
    content = header + ((sid + no_data * 7) * 5 + speech * 10) * 3
    if container_format:
        pytest.importorskip("av", minversion="15", reason="earlier versions cannot remux without an encoder")
        output = io.BytesIO()
        with av.open(io.BytesIO(content)) as source, av.open(output, "w", container_format) as target:
            stream = target.add_stream_from_template(source.streams.audio[0], opaque=True)
            for packet in filter(lambda packet: packet.size, source.demux()):
                packet.stream = stream
                target.mux(packet)
        content = output.getvalue()
    samples, lost_seconds = decode_bytes(content)
    assert len(samples) == 3 * 16_000 and lost_seconds == 0
    assert not samples[:10_000].any() and samples[13_000:16_000].any()


@pytest.mark.parametrize("riff_size", [0, 36, 0xFFFFFFFF])
@pytest.mark.parametrize("data_size", [0, 0xFFFFFFFF])
def test_streamed_wav_header_is_ignored(tmp_path, riff_size, data_size):
    path = tmp_path / "a.wav"
    soundfile.write(path, create_chord(16_000, seconds=3), 16_000)
    expected = read_audio(path)
    content = overwrite_bytes(path.read_bytes(), 4, riff_size.to_bytes(4, "little"))
    path.write_bytes(overwrite_bytes(content, 40, data_size.to_bytes(4, "little")))
    assert np.array_equal(read_audio(path), expected) and np.array_equal(read_audio(path, WINDOW_SAMPLES), expected)


@pytest.mark.parametrize("name", ["a.mp4", "a.mka"])
@pytest.mark.parametrize(("default_index", "expected_seconds"), [(0, 3), (1, 5)])
def test_default_track_is_read(tmp_path, name, default_index, expected_seconds):
    with av.open(str(tmp_path / name), "w") as container:
        streams = [container.add_stream("aac", rate=16_000, layout="mono") for _ in range(2)]
        streams[default_index].disposition = av.stream.Disposition.default.value
        for stream, seconds in zip(streams, (3, 5), strict=True):
            mux_frames(container, stream, create_chord(16_000, seconds)[None])
    assert len(read_audio(tmp_path / name)) / 16_000 == pytest.approx(expected_seconds, abs=0.15)


@pytest.mark.parametrize("suffix", ["mp3", "aac", "opus", "flac"])
def test_pipe_is_read_once(tmp_path, suffix):
    (tmp_path / "a").write_bytes(encode_bytes(suffix))
    with subprocess.Popen(["cat", tmp_path / "a"], stdout=subprocess.PIPE) as pipe:
        recording = Recording(f"/dev/fd/{pipe.stdout.fileno()}")
        assert not recording.is_rereadable()
        assert sum(map(len, stream_channels(recording))) / 16_000 == pytest.approx(7, abs=0.15)


def test_video_without_audio_raises(tmp_path):
    encode_file(tmp_path / "a.mp4", None, None, video=True)
    with pytest.raises(RFPromptError, match="has no sound track"):
        read_audio(tmp_path / "a.mp4")


def test_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", create_chord(16_000), 16_000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(RFPromptError, match="cannot be decoded"):
        read_audio("list.wav")


@pytest.mark.parametrize("rate", [0, 1, float("nan"), 10**9])
def test_invalid_sample_rate_raises(rate):
    with pytest.raises(RFPromptError, match="sample rate"):
        list(stream_audio(Recording("array", create_chord(100), rate), WINDOW_SAMPLES))


def test_pipe_is_rejected_at_duration_limit(tmp_path):
    soundfile.write(tmp_path / "a.wav", create_chord(16_000, seconds=60), 16_000)
    with subprocess.Popen(["cat", tmp_path / "a.wav"], stdout=subprocess.PIPE) as pipe:
        blocks = stream_audio(Recording(f"/dev/fd/{pipe.stdout.fileno()}", max_seconds=36))
        sample_count = 0
        with pytest.raises(RFPromptError, match="longer than the limit"):
            for block in blocks:
                sample_count += len(block)
    assert sample_count / 16_000 == pytest.approx(36, abs=0.5)
