"""Seeded sampling that depends on the set of clips, and not on their order."""

import hashlib
from dataclasses import replace
from itertools import cycle

import numpy as np
import pandas as pd

from rf_prompt_peft.data.clips import Task
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.labels import FAKE

DEFAULT_SEED = 2026


def shuffle_rows(rows: pd.DataFrame, seed: int | str) -> pd.DataFrame:
    """Return `rows` in the authors' order: by the SHA-256 digest of `seed|split|dataset|utt_id`."""
    keys = f"{seed}|" + rows["split"] + "|" + rows["dataset"] + "|" + rows["utt_id"]
    digests = b"".join([hashlib.sha256(key.encode()).digest()[:8] for key in keys.tolist()])
    return rows.iloc[np.argsort(np.frombuffer(digests, dtype=">u8"))]


def sample_round_robin(rows: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """Return up to `count` rows, taken round-robin from the generators that are not yet exhausted."""
    # With the seed of the later task assignment, a clip's position there would depend on its generator's size.
    rows = shuffle_rows(rows, f"draw {seed}")
    round_index = rows.groupby(["dataset", "generator"]).cumcount()
    return rows.iloc[np.argsort(round_index.to_numpy(), kind="stable")[:count]]


def limit_fakes(task: Task, unique: int, seed: int) -> Task:
    """Limit the number of distinct training fakes, as in the paper's Table 10.

    Args:
        task: The task to limit.
        unique: The maximum number of distinct fakes, which are sampled evenly from the generators.
        seed: The sampling seed.

    Returns:
        The task with the sampled fakes repeated to the original count. All other clips are unchanged.

    Raises:
        InvalidArgumentError: `unique` is less than 1.
    """
    if unique < 1:
        raise InvalidArgumentError(f"Cannot limit a task to {unique} unique fakes: it needs at least one to train on.")
    fakes = list(dict.fromkeys(clip for clip in task.train if clip.label == FAKE))
    if unique >= len(fakes):
        return task
    rows = pd.DataFrame(fakes).assign(split="train")
    sampled_fakes = cycle(fakes[index] for index in sample_round_robin(rows, unique, seed).index)
    return replace(task, train=[next(sampled_fakes) if clip.label == FAKE else clip for clip in task.train])
