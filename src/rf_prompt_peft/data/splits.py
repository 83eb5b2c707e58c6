"""Selection of the splits to read, and seeded sampling of those that a dataset lacks."""

import logging
from collections.abc import Collection

import pandas as pd

from rf_prompt_peft.data.sampling import shuffle_rows
from rf_prompt_peft.data.validation import qualify_with_dataset
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.labels import FAKE, REAL
from rf_prompt_peft.tables.columns import SPLITS

logger = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.2
# A speaker is not held out if that would remove more than this fraction of a class from train.
_MAX_HELD_OUT_FRACTION = 0.5


def select_source_splits(available: Collection[str], requested: Collection[str]) -> Collection[str]:
    """Return the splits to read for `requested`. A sampled split, and what remains of train, depend on all others."""
    return requested if "train" not in requested and set(requested) <= set(available) else available


def complete_splits(
    rows: pd.DataFrame, requested: Collection[str], seed: int, optional_splits: Collection[str] = SPLITS
) -> pd.DataFrame:
    """Return `rows` in which each task has the `optional_splits` that it lacked, if `requested` depends on them."""
    tasks = []
    for task, task_rows in rows.groupby("task", sort=False):
        available = set(task_rows["split"].unique())
        missing = set(optional_splits) - available if "train" in requested or set(requested) - available else set()
        if "train" in missing:
            source = "dev" if "dev" in available else "eval"
            logger.warning("%s has no train split, so its %s split is used for training.", task, source)
            task_rows = task_rows.assign(split=task_rows["split"].replace(source, "train"))
            missing.add(source)
        for split in ("eval", "dev"):
            if split in missing:
                task_rows = _sample_split(task_rows, str(task), split, seed)
        tasks.append(task_rows)
    return pd.concat(tasks) if tasks else rows


def _sample_split(rows: pd.DataFrame, task: str, split: str, seed: int) -> pd.DataFrame:
    """Move whole speakers from train to `split`, or else single recordings. The index of `rows` must be unique."""
    train = rows[rows["split"] == "train"]
    groupings = {"recording": "recording " + qualify_with_dataset(train, "utt_id")}
    if "speaker" in train and (has_speaker := train["speaker"].fillna("").replace("-", "") != "").any():
        speakers = "speaker " + qualify_with_dataset(train, "speaker")
        groupings = {"speaker": speakers.where(has_speaker, groupings["recording"]), **groupings}
    # Rows may repeat only in train.
    is_repeated = train.duplicated(["dataset", "utt_id", "path", "label"])
    for unit, groups in groupings.items():
        if selected := _select_groups(groups[~is_repeated], train["label"][~is_repeated], f"{split} {seed}"):
            is_selected = groups.isin(selected)
            if unit == "recording" and "speaker" in groupings:
                logger.warning("%s has too few speakers to hold any out, so %s shares them with train.", task, split)
            indices = train.index[is_selected & ~is_repeated]
            message = "%s has no %s split: sampled %d of %d train clips by %s, with seed %d."
            logger.info(message, task, split, len(indices), (~is_repeated).sum(), unit, seed)
            rows = rows.drop(train.index[is_selected & is_repeated])
            return rows.assign(split=rows["split"].mask(rows.index.isin(indices), split))
    real_count, fake_count = (((train["label"] == label) & ~is_repeated).sum() for label in (REAL, FAKE))
    raise DatasetError(
        f"{task} has no {split} split, and the {real_count:,} real and {fake_count:,} fake clips left in train are "
        "too few to sample one. Every split needs real and fake clips."
    )


def _select_groups(groups: pd.Series, labels: pd.Series, seed: str) -> list[str]:
    """Return groups that hold about `HELD_OUT_FRACTION` of each class, or none if a class cannot be divided."""
    counts = pd.DataFrame({"utt_id": groups, "real": labels == REAL, "fake": labels == FAKE})
    counts = shuffle_rows(counts.groupby("utt_id", as_index=False).sum().assign(split="", dataset=""), seed)
    totals, held_out, selected = counts[["real", "fake"]].sum().tolist(), [0, 0], []
    for group, *sizes in zip(*(counts[name].tolist() for name in ("utt_id", "real", "fake")), strict=True):
        classes = list(zip(sizes, held_out, totals, strict=True))
        is_needed = any(size and count < HELD_OUT_FRACTION * total for size, count, total in classes)
        if is_needed and all(count + size <= _MAX_HELD_OUT_FRACTION * total for size, count, total in classes):
            selected.append(group)
            held_out = [count + size for size, count, _ in classes]
    return selected if all(held_out) else []
