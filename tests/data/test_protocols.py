import hashlib
import random

import pandas as pd
import pytest

from rf_prompt_peft.data.preparing.protocols import build_protocols
from rf_prompt_peft.data.sampling import sample_round_robin
from rf_prompt_peft.tables.columns import SPLITS


def create_pool(counts):
    rows = [(*key, int(bool(key[2]))) for key, count in counts.items() for _ in range(count)]
    pool = pd.DataFrame(rows, columns=["dataset", "split", "mechanism", "label"])
    return pool.assign(utt_id=pool.index.astype(str), generator=pool["mechanism"])


def get_max_row_range(counts):
    return (counts.max(axis=1) - counts.min(axis=1)).max()


@pytest.mark.parametrize("seed", range(10))
def test_protocols_partition_the_pool_by_their_rules(seed):
    rng = random.Random(seed)
    dataset_count, mechanism_count = rng.choice([(2, 2), (3, 3), (2, 5), (4, 1), (11, 11)])
    pool = create_pool(
        {
            (f"d{dataset}", split, f"m{index}" if index else ""): rng.randint(1, 6) if index else rng.randint(25, 40)
            for dataset in range(dataset_count)
            for split in SPLITS
            for index in range(mechanism_count + 1)
        }
    )
    protocols, skip_reasons = build_protocols(pool, seed)
    assert list(skip_reasons) == ["protocol_2"] * (dataset_count != mechanism_count)
    reordered, _ = build_protocols(pool.sample(frac=1, random_state=seed), seed)

    for name, rows in protocols.items():
        assert rows.equals(reordered[name])
        assert sorted(rows[pool.columns].to_numpy().tolist()) == sorted(pool.to_numpy().tolist())
        assert (rows.groupby(["task", "split"])["label"].nunique() == 2).all()
        real, fakes = rows[rows["label"] == 0], rows[rows["label"] == 1]
        by_dataset = name in ("protocol_1", "protocol_4")
        dataset_order = [[f"d{index}"] for index in range(dataset_count)]
        order = dataset_order if by_dataset else [[f"m{index + 1}"] for index in range(mechanism_count)]
        assert fakes.groupby("task")["dataset" if by_dataset else "mechanism"].unique().map(list).tolist() == order

        real_counts, fake_counts = (
            pd.crosstab([clips["split"], clips["dataset"]], clips["task"]) for clips in (real, fakes)
        )
        if name in ("protocol_1", "protocol_2"):
            assert real.groupby("task")["dataset"].unique().map(list).tolist() == dataset_order
        elif name == "protocol_3":
            expected = fake_counts.mul(real_counts.sum(axis=1) / fake_counts.sum(axis=1), axis=0)
            assert (real_counts - expected).abs().max(axis=None) < 1
        else:
            assert get_max_row_range(real_counts) <= 1 and get_max_row_range(real_counts.groupby("split").sum()) <= 1


def test_proportional_assignment_uses_authors_order_and_breaks_ties_by_task_order():
    sizes = {"": 5, "M1": 2, "M2": 2}
    pool = create_pool({("d", split, name): count for split in SPLITS for name, count in sizes.items()})
    rows = build_protocols(pool, 2026)[0]["protocol_3"].query("label == 0 and split == 'train'")
    order = sorted("01234", key=lambda name: hashlib.sha256(f"2026|train|d|{name}".encode()).hexdigest())
    assert rows.groupby("task")["utt_id"].agg(list).tolist() == [order[:3], order[3:]]


def test_real_only_dataset_skips_protocols_1_and_3():
    keys = [("a", ""), ("a", "M1"), ("a", "M2"), ("b", "")]
    pool = create_pool({(dataset, split, mechanism): 4 for dataset, mechanism in keys for split in SPLITS})
    protocols, skip_reasons = build_protocols(pool, 0)
    assert list(protocols) == ["protocol_2", "protocol_4", "rami"]
    assert "b lacks one class" in skip_reasons["protocol_1"] and "b has none in dev" in skip_reasons["protocol_3"]


@pytest.mark.parametrize("seed", range(10))
def test_round_robin_sampling_is_balanced_and_ignores_row_order(seed):
    rng = random.Random(seed)
    pool = create_pool({("d", "train", f"g{index}"): rng.randint(1, 30) for index in range(5)})
    count = rng.randint(5, len(pool) - 1)
    sample = sample_round_robin(pool, count, seed)
    sampled, available = sample["generator"].value_counts(), pool["generator"].value_counts()
    assert sample["utt_id"].nunique() == count
    assert all(sampled[name] == available[name] or sampled[name] >= sampled.max() - 1 for name in available.index)
    assert sample.equals(sample_round_robin(pool.sample(frac=1, random_state=seed), count, seed))
    assert not sample.equals(sample_round_robin(pool, count, seed + 1))
