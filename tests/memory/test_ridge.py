from dataclasses import replace

import pytest
import torch
from synthetic_features import accumulate_statistics, draw_features

from rf_prompt_peft.memory import TaskStatistics, ridge
from rf_prompt_peft.memory.task_statistics import list_blocks


def solve_directly(features, labels, penalty):
    rows = features.double()
    scale, size = rows.std(dim=0, correction=0), rows.shape[1]
    rows = (rows - rows.mean(dim=0)) / scale
    return (
        torch.linalg.solve(rows.T @ rows + penalty * size * torch.eye(size), rows.T @ (1.0 - 2 * labels.double()))
        / scale
    )


def compute_direction_error(actual, expected):
    return float((actual / actual.norm() - expected / expected.norm()).norm())


@pytest.fixture
def penalty(monkeypatch):
    monkeypatch.setattr(ridge, "PENALTY", 0.3)
    return 0.3


@pytest.mark.parametrize(("feature_count", "batch_size"), [(40, 256), (40, 7), (300, 7)])
def test_solution_equals_ridge_regression(penalty, feature_count, batch_size):
    train, dev = (draw_features(27, 23, seed, feature_count=feature_count) for seed in (0, 1))
    weight = ridge.solve_ridge([accumulate_statistics(train, dev, batch_size=batch_size)]).weight[1]
    # The statistics' directions are rounded to float16, once for each batch.
    assert compute_direction_error(weight, solve_directly(train[0][:, 1], train[1], penalty)) < 2e-3


def test_truncated_statistics_classify_as_well_as_full_ridge(penalty):
    """A few strong nuisance directions hide the classes, as speakers and channels do."""
    generator = torch.Generator().manual_seed(0)
    nuisance = torch.randn(60, 500, generator=generator)

    def draw_split(count, seed):
        features, labels = draw_features(count, count, seed, shift=0.15, feature_count=500)
        return (features[:, 1] + 0.3 * torch.randn(2 * count, 60, generator=generator) @ nuisance)[:, None], labels

    train, (features, labels) = draw_split(1000, 0), draw_split(1000, 2)
    statistics = accumulate_statistics(train, draw_split(100, 1))

    def compute_d_prime(weight):
        real, fake = (features[labels == label, 0].double() @ weight for label in (0, 1))
        return float((real.mean() - fake.mean()) / real.std())

    full = compute_d_prime(solve_directly(train[0][:, 0], train[1], penalty))
    assert statistics.train[0].rank < 500 and full > 2
    assert compute_d_prime(ridge.solve_ridge([statistics]).weight[0].double()) > 0.9 * full


def test_unbalanced_tasks_in_any_order_equal_oversampled_batch_fit(penalty):
    large, small, dev = draw_features(40, 40, seed=0), draw_features(30, 10, seed=1), draw_features(20, 20, seed=2)
    tasks = [accumulate_statistics(large, dev, "large"), accumulate_statistics(small, dev, "small")]
    weight = ridge.solve_ridge(tasks).weight
    assert weight.equal(ridge.solve_ridge(tasks[::-1]).weight)
    repeated = torch.cat([torch.arange(40), *[torch.arange(30, 40)] * 2])
    features, labels = (torch.cat([first, second[repeated]]) for first, second in zip(large, small, strict=True))
    assert compute_direction_error(weight[1], solve_directly(features[:, 1], labels, penalty)) < 2e-3


def test_constant_features_do_not_break_solve():
    labels = torch.arange(200) % 2
    features = torch.randn(200, 1, 1000, generator=torch.Generator().manual_seed(0)) + labels[:, None, None]
    features[..., 40:] = -6.9077
    features[::7, :, 40:] += 5e-7
    statistics = accumulate_statistics((features[:186], labels[:186]), (features[186:], labels[186:]))
    assert ridge.solve_ridge([statistics]).dev_moments.d_prime > 3


def test_dev_statistics_give_score_moments_and_select_layers():
    features, labels = dev = draw_features(300, 300, seed=1)
    solution = ridge.solve_ridge([accumulate_statistics(draw_features(100, 100, seed=0), dev)])
    real, fake = (solution.predict(features[labels == label]) for label in (0, 1))
    assert solution.dev_moments[:2] == pytest.approx((real.mean().item(), fake.mean().item()), abs=1e-3)
    assert solution.dev_moments.std == pytest.approx(((real.var() + fake.var()) / 2).sqrt().item(), rel=0.15)
    assert solution.weight[0].norm() < 0.1 * solution.weight[1].norm()


@pytest.mark.parametrize("is_first", [True, False], ids=["as the first task", "after a large one"])
def test_class_imbalance_keeps_error_rates_balanced(is_first):
    old, new = 1.2 * (torch.arange(40) < 20), 1.2 * (torch.arange(40) >= 20)
    tasks = [accumulate_statistics(draw_features(1600, 16, 0, new), draw_features(400, 4, 1, new), "new")]
    if not is_first:
        tasks.append(accumulate_statistics(draw_features(1600, 1600, 3, old), draw_features(400, 400, 4, old), "old"))
    features, labels = draw_features(1000, 1000, 2, new)
    is_wrong = (ridge.solve_ridge(tasks).predict(features) > 0) != (labels == 0)
    assert is_wrong[:1000].float().mean() < 0.2 and is_wrong[1000:].float().mean() < 0.2


def test_threshold_equalizes_error_rates_of_classes_with_unequal_variances():
    def draw_examples(seed):
        labels = torch.arange(4000) % 2
        noise = torch.randn(4000, 1, 4, generator=torch.Generator().manual_seed(seed))
        return (2 + 3 * noise) * labels[:, None, None] + noise * (1 - labels[:, None, None]), labels

    task = TaskStatistics(["task"])
    task.dev_recording_counts.update({0: 2000, 1: 2000})
    for is_dev in (False, True):
        task.partial_fit(*draw_examples(int(is_dev)), torch.ones(4000), is_dev=is_dev)
    features, labels = draw_examples(2)
    is_wrong = (ridge.solve_ridge([task]).predict(features) > 0) != (labels == 0)
    # The midpoint of the means would give 2% and 25%.
    assert [is_wrong[labels == label].float().mean().item() for label in (0, 1)] == pytest.approx([0.16] * 2, abs=0.04)


def test_small_task_is_weighted_by_square_root_of_size_ratio():
    dev = draw_features(20, 20, seed=2)
    large = accumulate_statistics(draw_features(400, 400, seed=0), dev, "large")
    small = accumulate_statistics(draw_features(0, 4, seed=1), dev, "small")
    assert [block.count for block in list_blocks([small, large], "train")] == [400, 400, 40]


def test_false_alarm_limit_of_any_task_lowers_threshold():
    train, dev = (draw_features(500, 500, seed, shift=0.25) for seed in (0, 1))
    task, other = accumulate_statistics(train, dev), accumulate_statistics(train, dev, "other")
    real, _ = draw_features(4000, 0, seed=2)

    def measure_false_alarms(tasks):
        return float((ridge.solve_ridge(tasks).predict(real) <= 0).float().mean())

    assert measure_false_alarms([task, other]) > 0.15
    assert 0.01 < measure_false_alarms([task, replace(other, max_false_alarm_rate=0.03)]) < 0.06
    assert measure_false_alarms([replace(task, max_false_alarm_rate=0.49)]) == measure_false_alarms([task])
