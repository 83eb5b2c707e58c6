"""Text-to-speech generators and the WORLD vocoder, and their shared ffmpeg helpers."""

import json
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime
import pyworld
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from piper import PiperConfig, PiperVoice

Audio = NDArray[np.float64]

SAMPLING_RATE = 16_000
PCM = ("-f", "f64le", "-ac", "1", "-ar", str(SAMPLING_RATE))
G722 = ("-f", "g722")


def run_command(*command: str, stdin: bytes = b"") -> bytes:
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, check=True).stdout


def run_ffmpeg(data: bytes, input_options: tuple[str, ...], output_options: tuple[str, ...]) -> bytes:
    return run_command("ffmpeg", "-v", "error", *input_options, "-i", "-", *output_options, "-", stdin=data)


def decode_audio(data: bytes, input_options: tuple[str, ...] = ("-f", "wav")) -> Audio:
    return np.frombuffer(run_ffmpeg(data, input_options, PCM))


@dataclass(frozen=True)
class Recording:
    """One Asterisk prompt, recorded by a human speaker."""

    language: str
    name: str
    text: str
    path: Path

    def read_audio(self) -> Audio:
        return decode_audio(self.path.read_bytes(), G722)


class Generator(Protocol):
    """Synthesizes a fake with the transcript of a recording."""

    @property
    def name(self) -> str: ...

    def __call__(self, recording: Recording) -> Audio: ...


@dataclass(frozen=True)
class Espeak:
    name: str
    variant: str

    def __call__(self, recording: Recording) -> Audio:
        voice = f"{recording.language}+{self.variant}"
        return decode_audio(
            run_command("espeak-ng", "-v", voice, "-s", "155", "--stdout", stdin=recording.text.encode())
        )


@dataclass(frozen=True)
class World:
    name: str

    def __call__(self, recording: Recording) -> Audio:
        return pyworld.synthesize(
            *pyworld.wav2world(recording.read_audio()[: 6 * SAMPLING_RATE].copy(), SAMPLING_RATE), SAMPLING_RATE
        )


@dataclass(frozen=True)
class Festival:
    name: str
    voice: str

    def __call__(self, recording: Recording) -> Audio:
        options = ("-eval", f"(voice_{self.voice})", "-otype", "raw", "-F", str(SAMPLING_RATE))
        return np.frombuffer(run_command("text2wave", *options, stdin=recording.text.encode()), np.int16) / 2**15


@dataclass(frozen=True)
class Flite:
    name: str
    voice: str

    def __call__(self, recording: Recording) -> Audio:
        return decode_audio(run_command("flite", "-voice", self.voice, "-t", recording.text, "-o", "/dev/stdout"))


@dataclass(frozen=True)
class Piper:
    name: str
    model: str

    def __call__(self, recording: Recording) -> Audio:
        voice = load_piper_voice(self.model)
        audio = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(recording.text)])
        return decode_audio(audio.tobytes(), ("-f", "f32le", "-ar", str(voice.config.sample_rate)))


@cache
def load_piper_voice(model: str) -> PiperVoice:
    weights, config = (hf_hub_download("rhasspy/piper-voices", model + suffix) for suffix in (".onnx", ".onnx.json"))
    # VITS samples noise inside the graph: a seed and a single thread make it deterministic.
    onnxruntime.set_seed(0)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(weights, options)
    return PiperVoice(session, PiperConfig.from_dict(json.loads(Path(config).read_bytes())))
