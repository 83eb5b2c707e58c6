"""Input beyond the documented limits is rejected with its name, the cause and a remedy, within resource limits."""

import gzip
import json
import os
import re
import struct
import sys
import zipfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from formats import make
from fresh_process import run_steps
from pyarrow import parquet

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")]

# The CPU time and memory that each step may add to the process's. Reading the largest inputs fully would exceed both.
SET_RESOURCE_LIMITS = """
import psutil, resource, time
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, resource.getrlimit(resource.RLIMIT_CPU)[1]))
data_limit = psutil.Process().memory_info().data + 1_500_000_000
resource.setrlimit(resource.RLIMIT_DATA, (data_limit, resource.getrlimit(resource.RLIMIT_DATA)[1]))
"""
SCORE_ARRAYS = """
import numpy as np
from rf_prompt_peft import Detector

arrays = [np.broadcast_to(np.float32(0.1), shape) for shape in [(49 * 3600 * 16_000,), (64_600, 64_600)]]
for result in Detector.from_pretrained("learned").score(arrays, sampling_rate=16_000):
    print(result.reason)
"""
TOO_LONG = "is longer than the limit of 48 hours. Split it"
AUDIO_ERRORS = {
    "days.wav": TOO_LONG,
    "days.flac": TOO_LONG,
    "days-in-a-minute.flac": TOO_LONG,
    "days.mka": TOO_LONG,
    "slow.wav": "has a sample rate of 1 Hz. Resample",
    "fast.wav": "has a sample rate of 2000000000 Hz. Resample",
    "wide.wav": "has 65,535 channels, and the limit is 1,024. Mix it down",
}
# The true duration of each file, in seconds.
VALID_AUDIO_SECONDS = {"widest.wav": 1, "fastest.wav": 1, "streamed.wav": 40, "a-minute-in-years.flac": 60}
TOO_LARGE = " is larger than the limit of 500,000,000 bytes. Remove columns or split it"
TABLE_ERRORS = {
    "huge.csv": TOO_LARGE,
    "huge.csv.gz": TOO_LARGE,
    "long.csv.gz": " has more than the limit of 50,000,000 cells. Remove columns or split it",
    "wide.csv.gz": ", line 3: longer than the limit of 1,000,000 characters. Put each row",
}
DATASET_ERRORS = {
    "huge.zip": f"train.csv.gz{TOO_LARGE}",
    "locked.zip": "train.csv.* Extract the archive",
    "dataset": "dataset has 12,000,000 clips, and the limit is 10,000,000. Prepare a smaller pool",
}


def write_wav(name, channels=1, rate=16_000, size=400_000, header_size=None):
    """Write 8-bit noise. Beyond the first megabyte, the file is sparse."""
    layout = (b"RIFF", 0xFFFFFFFF, b"WAVEfmt ", 16, 1, channels, rate, rate, channels, 8, b"data", header_size or size)
    header = struct.pack("<4sI8sIHHIIHH4sI", *layout)
    Path(name).write_bytes(header + np.random.default_rng(0).bytes(min(size, 10**6)))
    os.truncate(name, len(header) + size)


def copy_with_sample_count(source, target, count):
    """Copy a FLAC file with another sample count, which is the last 36 bits before its header's checksum."""
    content = bytearray(Path(source).read_bytes())
    content[18:26] = (int.from_bytes(content[18:26]) >> 36 << 36 | count).to_bytes(8)
    Path(target).write_bytes(content)


def write_audio_files():
    write_wav("days.wav", size=49 * 3600 * 16_000)
    write_wav("slow.wav", rate=1)
    write_wav("fast.wav", rate=2 * 10**9)
    write_wav("wide.wav", channels=65_535)
    write_wav("widest.wav", channels=1_024, rate=1_000, size=1_024_000)
    write_wav("fastest.wav", rate=10**6, size=10**6)
    write_wav("streamed.wav", size=40 * 16_000, header_size=0xFFFFFFFF)

    soundfile.write("minute.flac", np.random.default_rng(0).uniform(-1, 1, 60_000), 1_000)
    copy_with_sample_count("minute.flac", "a-minute-in-years.flac", 2**36 - 1)
    # A square wave whose edges align with FLAC's blocks compresses 49 hours to under a megabyte.
    with soundfile.SoundFile("days.flac", "w", 1_000, 1, compression_level=0.5) as sound:
        for _ in range(49):
            sound.write(np.repeat(np.tile(np.int16([9_000, -9_000]), 440), 4_096))
    copy_with_sample_count("days.flac", "days-in-a-minute.flac", 60_000)
    with av.open("days.flac") as source, av.open("days.mka", "w") as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)


def write_tables():
    Path("huge.csv").touch()
    os.truncate("huge.csv", 20 * 10**9)
    start, rows = gzip.compress(b"id,label,score\na,0,1\n"), gzip.compress(b"a,0,1\n" * 10**6)
    Path("huge.csv.gz").write_bytes(start + rows * 1_000)
    Path("long.csv.gz").write_bytes(start + rows * 80)
    Path("wide.csv.gz").write_bytes(start + gzip.compress(b"," * 10**6) * 400)

    with zipfile.ZipFile("huge.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("task/train.csv.gz", Path("huge.csv.gz").read_bytes())
    with zipfile.ZipFile("locked.zip", "w") as archive:
        archive.writestr("task/train.csv", "")
        archive.filelist[0].flag_bits |= 1
    for path in Path("dataset/rami").iterdir():
        parquet.write_table(pa.table({"label": pa.repeat(0, 4_000_000)}), path)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    make.copy_directory(make.HERE / "v1", directory, make.ROOT, directory.as_posix())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        write_audio_files()
        write_tables()
    steps = {
        **{name: ["score", "learned", name, "--json"] for name in AUDIO_ERRORS | VALID_AUDIO_SECONDS},
        **{name: ["evaluate", name] for name in TABLE_ERRORS},
        **{name: [*make.MEMORY, "--output_dir", "out", "--dataset", name] for name in DATASET_ERRORS},
        "first window": ["score", "learned", "days.wav", "--first_window", "--json"],
        "arrays": SCORE_ARRAYS,
    }
    limited_steps = {"load": "import av, rf_prompt_peft.training"}
    for name, step in steps.items():
        limited_steps |= {f"set limits for {name}": SET_RESOURCE_LIMITS, name: step}
    # Arrow's default allocator reserves a gigabyte that it does not use.
    return run_steps(
        limited_steps, directory, os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "CUDA_VISIBLE_DEVICES": ""}
    )


@pytest.mark.parametrize("name", AUDIO_ERRORS)
def test_audio_beyond_limits_is_rejected(outcomes, name):
    (result,) = json.loads(outcomes[name].out)
    assert result["reason"].startswith(f"{name} {AUDIO_ERRORS[name]}") and outcomes[name].status == 1
    assert result["verdict"] == ("too long" if AUDIO_ERRORS[name] == TOO_LONG else "unreadable")


@pytest.mark.parametrize(("name", "seconds"), [*VALID_AUDIO_SECONDS.items(), ("first window", 4.0375)])
def test_audio_at_limits_or_with_wrong_header_length_is_read(outcomes, name, seconds):
    (result,) = json.loads(outcomes[name].out)
    # The files contain noise. Among 1,024 channels of it, the voice activity detector has false positives.
    expected_verdicts = {"first window": ("real", "fake"), "widest.wav": ("real", "fake", "no speech")}
    assert result["seconds"] == seconds and result["verdict"] in expected_verdicts.get(name, ("no speech",))


def test_arrays_beyond_limits_are_rejected(outcomes):
    long, wide = outcomes["arrays"].out.splitlines()
    assert long.startswith(f"<recording 0> {TOO_LONG}") and wide.startswith("<recording 1> has 64,600 channels")


@pytest.mark.parametrize("name", TABLE_ERRORS)
def test_tables_beyond_limits_are_rejected(outcomes, name):
    assert outcomes[name].status == 1 and outcomes[name].err.startswith(f"rf-prompt: {name}{TABLE_ERRORS[name]}")


@pytest.mark.parametrize("name", DATASET_ERRORS)
def test_datasets_beyond_limits_are_rejected(outcomes, name):
    assert outcomes[name].status == 1 and re.search(DATASET_ERRORS[name], outcomes[name].err)
