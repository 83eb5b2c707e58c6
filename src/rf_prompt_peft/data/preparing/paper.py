"""The paper's tables in `paper.yaml`: each generator's mechanism, and the quotas that the pool is sampled to."""

from collections.abc import Collection
from importlib.resources import files

import pandas as pd
import yaml

from rf_prompt_peft.data.sampling import sample_round_robin
from rf_prompt_peft.data.validation import qualify_with_dataset
from rf_prompt_peft.labels import FAKE
from rf_prompt_peft.tables.columns import map_names, normalize_name
from rf_prompt_peft.utils.error_collector import ErrorCollector

PAPER = yaml.safe_load((files(__package__) / "paper.yaml").read_text(encoding="utf-8"))
_MECHANISMS = {
    normalize_name(f"{dataset}/{generator}"): mechanism
    for dataset, mechanisms in PAPER["generators"].items()
    for mechanism, generators in mechanisms.items()
    for generator in generators
}

# Clip counts by (dataset, split, mechanism). The mechanism of real speech is "".
Quotas = dict[tuple[str, str, str], int]


def fill_mechanisms(rows: pd.DataFrame, errors: ErrorCollector, remedy: str) -> pd.DataFrame:
    """Fill in the fakes' empty mechanisms from Table 6."""
    fakes = rows[(rows["label"] == FAKE) & (rows["mechanism"] == "")]
    generators = qualify_with_dataset(fakes.replace({"generator": {"": "(no generator)"}}), "generator")
    mechanisms = map_names(generators, _MECHANISMS)
    unknown = [f"{name} ({count:,} clips)" for name, count in generators[mechanisms.isna()].value_counts().items()]
    errors.add("Generators that are not in the paper's Table 6", sorted(unknown), remedy, max_examples=100)
    return rows.assign(mechanism=mechanisms.astype("str").reindex(rows.index).fillna(rows["mechanism"]))


def get_quotas(datasets: Collection[str]) -> Quotas:
    """Return Table 5 for `datasets`, without any mechanism that they cannot supply in every split."""
    quotas = {(dataset, split, ""): count for dataset in datasets for split, count in PAPER["real"].items()}
    for mechanism, splits in PAPER["fakes"].items():
        if all(counts.keys() & datasets for counts in splits.values()):
            for split, counts in splits.items():
                quotas |= {(name, split, mechanism): count for name, count in counts.items() if name in datasets}
    return quotas


def sample_pool(rows: pd.DataFrame, quotas: Quotas, seed: int, errors: ErrorCollector) -> pd.DataFrame:
    """Sample `quotas` from the rows of complete corpora, evenly over generators."""
    # A fake with an unknown mechanism is already reported, and must not count as real speech.
    rows = rows[(rows["label"] == FAKE) == (rows["mechanism"] != "")]
    groups = rows.groupby(["dataset", "split", "mechanism"]).indices
    samples = {key: sample_round_robin(rows.iloc[groups.get(key, [])], count, seed) for key, count in quotas.items()}
    deficits = [
        f"{dataset} {split} has {len(clips):,} of {quota:,} {mechanism or 'real'} clips"
        for (dataset, split, mechanism), clips in samples.items()
        if len(clips) < (quota := quotas[dataset, split, mechanism])
    ]
    errors.add("Too few clips for the paper's pool", deficits, "Check for truncated label files.", len(deficits))
    return pd.concat(samples.values(), ignore_index=True)
