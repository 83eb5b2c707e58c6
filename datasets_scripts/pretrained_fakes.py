"""The fakes that are generated from a pool's real clips, for the pretrained detector."""

import multiprocessing
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import resynthesis
import soundfile
import torch
import xxhash
from synthesis import SAMPLING_RATE, Audio, Espeak, Festival, Flite, Generator, Piper, Recording
from tqdm import tqdm

from rf_prompt_peft.audio import WINDOW_SAMPLES
from rf_prompt_peft.utils.hardware import disable_heap_trimming

# Each maps to its function and to the fraction of the real clips that it resynthesizes.
VOCODERS: dict[str, tuple[Callable[[Audio, np.random.Generator], Audio], float]] = {
    "mimi": (resynthesis.resynthesize_mimi, 0.65),
    "griffin_lim": (resynthesis.resynthesize_griffin_lim, 0.25),
    "world": (resynthesis.resynthesize_world, 0.12),
    "world_conversion": (resynthesis.convert_voice, 0.08),
    "lpc": (resynthesis.resynthesize_lpc, 0.06),
}
# Each maps to the fraction of the English transcripts that it speaks. No voice is from CMU ARCTIC, a test corpus.
VOICES: dict[Generator, float] = {
    Piper("piper_ljspeech", "en/en_US/ljspeech/medium/en_US-ljspeech-medium"): 0.08,
    Espeak("espeak_m1", "m1"): 0.03,
    Espeak("espeak_f3", "f3"): 0.03,
    Flite("flite_kal16", "kal16"): 0.05,
    Festival("festival_kal", "kal_diphone"): 0.05,
}
# The small corpora hold the studio speech, so their clips are resynthesized more often.
_SMALL_CORPUS_CLIPS, _SMALL_CORPUS_FACTOR = 60, 2.5
_MIN_WORDS, _MAX_WORDS = 4, 16


def plan_fakes(real: pd.DataFrame, audio_directory: Path) -> pd.DataFrame:
    """Return a row for each fake. It keeps its source's corpus and language, and names the source in `source_path`."""
    is_small = real.groupby("dataset")["utt_id"].transform("size") <= _SMALL_CORPUS_CLIPS
    is_speakable = real["language"].eq("en") & (real["transcript"].str.split().str.len() >= _MIN_WORDS)
    fractions = {name: fraction * _SMALL_CORPUS_FACTOR**is_small for name, (_, fraction) in VOCODERS.items()}
    fractions |= {voice.name: fraction * is_speakable for voice, fraction in VOICES.items()}
    groups = []
    for name, fraction in fractions.items():
        ids = real["utt_id"] + f"_{name}"
        paths = ids.map(lambda utt_id: str(audio_directory / f"{utt_id}.flac"))
        fakes = real.assign(utt_id=ids, audio_path=paths, source_path=real["audio_path"], label=1, generator=name)
        groups.append(fakes[ids.map(lambda utt_id: _create_rng(f"select {utt_id}").random()) < fraction])
    return pd.concat(groups, ignore_index=True)


def generate_fakes(fakes: pd.DataFrame, process_count: int) -> None:
    """Write the fakes that do not exist yet."""
    rows = [row for row in fakes.to_dict("records") if not Path(row["audio_path"]).exists()]
    with multiprocessing.get_context("spawn").Pool(process_count, partial(torch.set_num_threads, 1)) as pool:
        for _ in tqdm(pool.imap_unordered(_write_fake, rows), "Generating", len(rows), mininterval=5):
            pass


def _write_fake(row: dict[str, str]) -> None:
    disable_heap_trimming()
    name, path, source = row["generator"], Path(row["audio_path"]), Path(row["source_path"])
    if name in VOCODERS:
        audio = VOCODERS[name][0](soundfile.read(source)[0], _create_rng(row["utt_id"]))
    else:
        text = " ".join(row["transcript"].lower().split()[:_MAX_WORDS])
        audio = next(voice for voice in VOICES if voice.name == name)(Recording("en", row["utt_id"], text, source))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(".partial")
    soundfile.write(temporary, audio[:WINDOW_SAMPLES] / max(1, np.abs(audio).max()), SAMPLING_RATE, format="FLAC")
    temporary.replace(path)


def _create_rng(key: str) -> np.random.Generator:
    return np.random.default_rng(xxhash.xxh3_64_intdigest(key.encode()))
