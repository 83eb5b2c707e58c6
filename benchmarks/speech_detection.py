"""Count the clips of a pool that get `no speech`. Labels 0 and 1 are speech, and 2 is not."""

import argparse
import time
from pathlib import Path

import pandas as pd

from rf_prompt_peft.audio import Recording
from rf_prompt_peft.audio.windows import WindowIterator
from rf_prompt_peft.errors import InvalidAudioError


def get_outcome(path: Path) -> str:
    try:
        list(WindowIterator(Recording(str(path))))
    except InvalidAudioError as error:
        return error.verdict
    return "scored"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path, help="a CSV with audio_path and label")
    pool = parser.parse_args().pool
    rows, start = pd.read_csv(pool), time.process_time()
    outcomes = [get_outcome(pool.parent / path) for path in rows["audio_path"]]
    print(pd.crosstab(rows["label"].map({0: "speech", 1: "speech", 2: "not speech"}), pd.Series(outcomes, name="")))
    print(f"{1000 * (time.process_time() - start) / len(rows):.0f} ms of CPU time per clip, with decoding.")
