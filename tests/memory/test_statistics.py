import pytest
import torch
from synthetic_features import accumulate_statistics, draw_features
from torch.testing import assert_close

from rf_prompt_peft import RFPromptConfig
from rf_prompt_peft.checkpoint.memory import get_feature_spec, read_memory_state
from rf_prompt_peft.checkpoint.method_state import pack_state
from rf_prompt_peft.errors import CheckpointError
from rf_prompt_peft.memory import FeatureSpec, MemoryState, TaskStatistics
from rf_prompt_peft.memory.moments import Moments
from rf_prompt_peft.memory.task_statistics import MAX_DEV_RANK, MAX_TRAIN_RANK, compute_mean, list_blocks

SPEC = FeatureSpec("me/backbone", "commit", "fingerprint", 1, 2, 40, "two")


def compute_scatter(moments, layer=1):
    rows = moments.compute_rows(layer)
    return rows.T @ rows


def test_batches_and_ranks_add_up_to_weighted_moments():
    features, labels = draw_features(30, 30, seed=0)
    weights = 0.1 + torch.rand(60, generator=torch.Generator().manual_seed(0))
    generators, total = ["even", "odd"] * 30, TaskStatistics(["task"])
    # The first rank has only real examples, and the last has none.
    for shard in (range(20), range(20, 60), range(0)):
        local = TaskStatistics([])
        for batch in (list(shard[start : start + 7]) for start in range(0, len(shard), 7)):
            local.partial_fit(features[batch], labels[batch], weights[batch], [generators[i] for i in batch])
        total += local
    for moments, selected in ((total.train[1], slice(30, 60)), (total.generators["odd"], slice(31, 60, 2))):
        rows, row_weights = features[selected, 1], weights[selected]
        scatter = rows.double().T.cov(correction=0, aweights=row_weights).float() * row_weights.sum()
        assert float(moments.count) == pytest.approx(float(row_weights.sum()))
        assert_close(moments.mean[1], row_weights @ rows / row_weights.sum())
        assert_close(moments.scale[1] ** 2, scatter.diagonal(), atol=0, rtol=1e-4)
        if moments.rank:
            assert_close(compute_scatter(moments), scatter, atol=0.02, rtol=0)
    assert total.train[1].rank and not total.generators["odd"].rank


def test_truncation_keeps_diagonal_and_principal_directions():
    generator = torch.Generator().manual_seed(0)
    signal = torch.randn(200, 5, generator=generator) @ torch.randn(5, 80, generator=generator)
    features = draw_features(200, 0, seed=1, feature_count=80)[0] * 0.3 + signal[:, None]
    full = Moments.from_examples(features, torch.ones(200))
    truncated = full.truncate(10)
    assert truncated.rank == 10 and truncated.scale.equal(full.scale)
    assert (compute_scatter(truncated) - compute_scatter(full)).norm() < 0.03 * compute_scatter(full).norm()


def test_repeated_sketch_keeps_variance_of_early_examples():
    """Only the first batch varies, and it is projected again for each later batch."""
    features = draw_features(40, 0, seed=0, feature_count=200)[0]
    moments = expected = Moments.from_examples(features, torch.ones(40))
    constant = Moments.from_examples(features.mean(dim=0).expand(1, -1, -1), torch.ones(1))
    for _ in range(300):
        moments = (moments + constant).sketch(38)
    assert 0.5 < float(compute_scatter(moments).trace() / compute_scatter(expected).trace()) < 2


def test_rank_is_bounded_while_accumulating():
    statistics = TaskStatistics(["task"])
    for seed in range(4):
        for is_dev in (False, True):
            statistics.partial_fit(*draw_features(256, 0, seed), torch.ones(256), is_dev=is_dev)
        assert statistics.train[0].rank <= 2 * MAX_TRAIN_RANK and statistics.dev[0].rank <= 4 * MAX_DEV_RANK


def test_stored_size_follows_data_up_to_a_limit():
    def measure_bytes(count):
        train, dev = (draw_features(size, size, seed=size, feature_count=512) for size in (count, count // 4))
        tensors = MemoryState(SPEC, [accumulate_statistics(train, dev)]).to_tensors()
        return sum(tensor.nbytes for tensor in tensors.values())

    small, medium, large, largest = map(measure_bytes, (20, 80, 500, 800))
    # Under 3 bytes for each feature of the 200 examples.
    assert 2 * small < medium < 3 * 200 * 2 * 512 and large == pytest.approx(largest, abs=10)


def test_state_round_trips_with_its_header():
    task = accumulate_statistics(draw_features(5, 0, seed=0), draw_features(3, 0, seed=1))
    tensors = MemoryState(SPEC, [task]).to_tensors()
    restored = MemoryState.from_tensors(tensors, spec=None, task_names=[])
    assert vars(restored.spec) == vars(SPEC) and list(restored.tasks[0].train) == [0]
    assert_close(restored.to_tensors(), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("balance_tasks", [True, False])
def test_state_of_unequal_tasks_matches_center_of_either_weighting(balance_tasks):
    shape = {"num_layers": 2, "memory_first_layer": 1, "memory_width": 40}
    config, dev = RFPromptConfig(memory=True, head="none", prompts="none", **shape), draw_features(5, 5, seed=0)
    tasks = [accumulate_statistics(draw_features(size, size, seed=size), dev, str(size)) for size in (5, 50)]
    packed = pack_state(MemoryState(get_feature_spec(config), tasks).to_tensors(), 2)
    center = compute_mean(list_blocks(tasks, "train", balance_tasks)).float()
    assert [task.names for task in read_memory_state(packed, config, [], center).tasks] == [["5"], ["50"]]
    with pytest.raises(CheckpointError, match="from another detector"):
        read_memory_state(packed, config, [], center + 0.01)
