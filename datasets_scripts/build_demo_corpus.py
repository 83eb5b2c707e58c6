"""Build the demo corpus: Asterisk's recorded prompts, each paired with a fake of the same transcript.

The corpus's README.md lists what to install and credits the sources.
"""

import argparse
import csv
import gzip
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from synthesis import (
    G722,
    PCM,
    SAMPLING_RATE,
    Audio,
    Espeak,
    Festival,
    Flite,
    Generator,
    Piper,
    Recording,
    World,
    decode_audio,
    run_ffmpeg,
)
from tqdm import tqdm

PAIR_COUNTS = {"train": 40, "dev": 12, "eval": 20}
MAX_SAMPLES = 64_600
MAX_WORDS = 16  # More words than fit in MAX_SAMPLES.
FRAME_LENGTH = SAMPLING_RATE // 100
SPEECH_RMS = 10 ** (-26 / 20)
FLOOR_RMS = 10 ** (-66 / 20)
# A constant bit rate makes the file size independent of the label; bitexact fixes the Ogg header's serial number.
OPUS = ("-c:a", "libopus", "-b:a", "28k", "-vbr", "off", "-fflags", "+bitexact", "-f", "ogg")


@dataclass(frozen=True)
class Task:
    name: str
    languages: tuple[str, ...]
    generators: tuple[Generator, ...]


# The last two tasks have only English voices, and exhaust the English recordings.
TASKS = (
    Task(
        "1_formant",
        ("es", "fr", "it", "ru"),
        (Espeak("espeak_m3", "m3"), Espeak("espeak_f2", "f2"), Espeak("espeak_f4", "f4")),
    ),
    Task("2_world_vocoder", ("es", "fr", "it", "ru"), (World("world"),)),
    Task(
        "3_diphone_parametric",
        ("en",),
        (Festival("festival_kal", "kal_diphone"), Flite("flite_slt", "slt"), Flite("flite_rms", "rms")),
    ),
    Task(
        "4_vits",
        ("en",),
        (
            Piper("piper_ljspeech", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"),
            Piper("piper_john", "en/en_US/john/medium/en_US-john-medium"),
            Piper("piper_cori", "en/en_GB/cori/high/en_GB-cori-high"),
        ),
    ),
)


def read_recordings(language: str) -> Iterator[Recording]:
    """Yield the prompts that are plain speech, with the first words of their transcripts."""
    transcripts = Path(f"/usr/share/doc/asterisk-core-sounds-{language}/core-sounds-{language}.txt.gz")
    lines = gzip.decompress(transcripts.read_bytes()).decode()
    for name, text in re.findall(r"^([\w-]+): *(.+)$", lines, re.MULTILINE):
        path = Path("/usr/share/asterisk/sounds", language, f"{name}.g722")
        words = re.sub(r'\.{2,}|["…]', " ", text).split()
        # Brackets mark tones, noises and stage directions.
        if path.exists() and len(words) >= 3 and not re.search(r"[\[(<]", text) and "monkeys" not in name:
            yield Recording(language, name, " ".join(words[:MAX_WORDS]), path)


def extract_phrases(text: str) -> set[tuple[str, ...]]:
    """Return the sentences of `text` and its first six words, which may be all that a truncated clip contains."""
    sentences = (tuple(re.findall(r"\w+", part)) for part in re.split(r"[.!?]", text.lower()))
    return {tuple(re.findall(r"\w+", text.lower())[:6]), *filter(None, sentences)}


def select_recordings(language: str, rng: np.random.Generator) -> Iterator[Recording]:
    """Return as many of the longest recordings as `TASKS` need, shuffled, with no phrase in common."""
    count = sum(sum(PAIR_COUNTS.values()) // len(task.languages) for task in TASKS if language in task.languages)
    selected: list[Recording] = []
    seen_phrases: set[tuple[str, ...]] = set()
    for recording in sorted(read_recordings(language), key=lambda candidate: -candidate.path.stat().st_size):
        if seen_phrases.isdisjoint(phrases := extract_phrases(recording.text)):
            selected.append(recording)
            seen_phrases |= phrases
    if len(selected) < count:
        raise SystemExit(f"Need {count} distinct recordings in '{language}', found {len(selected)}.")
    return (selected[index] for index in rng.permutation(count))


def normalize_level(audio: Audio) -> Audio:
    return (audio - audio.mean()) * SPEECH_RMS / audio.std()


def trim_silence(audio: Audio) -> Audio:
    """Drop the frames at either end that are more than 25 dB below the peak energy."""
    energy = audio[: len(audio) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH).var(axis=1)
    active_frames = np.flatnonzero(energy > energy.max() * 10**-2.5)
    return audio[active_frames[0] * FRAME_LENGTH : (active_frames[-1] + 1) * FRAME_LENGTH]


def create_pair(recording: Recording, generator: Generator, rng: np.random.Generator) -> Iterator[bytes]:
    """Yield the real clip, then its fake, as Ogg Opus of equal length and level."""
    # The recordings are G.722-encoded, so the fakes are transcoded through G.722 too.
    fake = decode_audio(run_ffmpeg(normalize_level(generator(recording)).tobytes(), PCM, G722), G722)
    pair = trim_silence(recording.read_audio()), trim_silence(fake)
    # Truncate both, or only the faster speaker's clip would contain the end of the sentence.
    length = min(MAX_SAMPLES, int(0.95 * min(map(len, pair))))
    fade = np.minimum(1, np.minimum(np.arange(length), np.arange(length)[::-1]) / FRAME_LENGTH)
    # Opus shifts the level by about 0.1 dB, depending on the class. A random gain masks that difference.
    gain = 10 ** (rng.uniform(-8, 2) / 20)
    for audio in pair:
        # A common noise floor masks the digital silence in a synthesizer's pauses.
        clip = normalize_level(audio[:length] * fade) + rng.normal(0, FLOOR_RMS, length)
        yield run_ffmpeg((gain * clip).tobytes(), PCM, OPUS)


def build_corpus(output_dir: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    languages = sorted({language for task in TASKS for language in task.languages})
    recordings = {language: select_recordings(language, rng) for language in languages}
    (output_dir / "audio").mkdir(parents=True, exist_ok=True)
    for task in TASKS:
        (output_dir / task.name).mkdir(exist_ok=True)
        voices = zip(cycle(task.languages), cycle(task.generators))
        for split, count in PAIR_COUNTS.items():
            rows = [("utt_id", "audio_path", "label", "dataset", "generator")]
            for _ in tqdm(range(count), desc=f"{task.name} {split}"):
                language, generator = next(voices)
                recording = next(recordings[language])
                for label, clip in enumerate(create_pair(recording, generator, rng)):
                    utt_id = f"{language}_{recording.name}_{generator.name if label else 'real'}"
                    path = f"audio/{utt_id}.ogg"
                    (output_dir / path).write_bytes(clip)
                    rows.append((utt_id, f"../{path}", str(label), task.name, generator.name if label else "-"))
            with (output_dir / task.name / f"{split}.csv").open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    build_corpus(args.output_dir, args.seed)
