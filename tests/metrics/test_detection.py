import json
from statistics import NormalDist

import numpy as np
import pytest

from rf_prompt_peft import metrics
from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.metrics.continual import compute_eer_matrix, get_lower_triangle


def create_random_trials(seed, size=60):
    rng = np.random.default_rng(seed)
    labels = np.append([0, 1], rng.random(size) < rng.uniform(0.2, 0.8)).astype(int)
    return rng.normal(size=len(labels)) - labels * rng.uniform(0, 2), labels


def test_metrics_match_official_results(shared):
    cases = json.loads((shared / "metrics" / "expected.json").read_text())["cases"]
    assert len(cases) == 24
    for name, case in cases.items():
        result = metrics.evaluate_scores(shared / "metrics" / case["file"]).metrics
        result["eer"] /= 100
        case["cllr"] = case["unofficial"]["cllr_stable"] if case["cllr"] is None else case["cllr"]
        for key in ("eer", "eer_threshold", "min_dcf", "act_dcf", "cllr"):
            assert result[key] == pytest.approx(case[key], abs=1e-9), (name, key)
        assert result["looks_inverted"] == ("inverted" in name or "as_published" in name), name


def test_continual_metrics_match_the_paper(shared):
    for case in json.loads((shared / "metrics" / "continual.json").read_text()).values():
        assert metrics.average_eer(case["eer_percent"]) == pytest.approx(case["average_eer"], abs=5e-4)
        assert metrics.average_forgetting(case["eer_percent"]) == pytest.approx(case["average_forgetting"], abs=5e-4)


def test_metrics_match_hand_computed_values():
    assert metrics.find_equal_error_point([0.9, 0.8, 0.4, 0.6, 0.3, 0.1], [0, 0, 0, 1, 1, 1]) == (1 / 3, 0.4)
    assert metrics.equal_error_rate([1, 1, 1, 1], [1, 1, 0, 0]) == 1
    assert metrics.cllr([0, 0], [0, 1]) == pytest.approx(1)
    assert metrics.cllr([-1000, 1000], [0, 1]) == pytest.approx(1000 / np.log(2))
    assert metrics.act_dcf([-np.log(1.9)] * 2, [0, 1]) == 1


def test_eer_matrix_follows_task_order_and_yields_forgetting():
    by_task_rows = [{"b": {"eer": 40}, "a": {"eer": 5}}, {"b": {"eer": 4}, "a": {"eer": 7}}]
    matrix = compute_eer_matrix(by_task_rows, ["a", "b"])
    assert matrix == [[5, 40], [7, 4]] and get_lower_triangle(matrix) == [[5], [7, 4]]
    assert metrics.average_forgetting([[5]]) is None
    assert metrics.average_forgetting([[5], [3, 4], [6, 2, 9]]) == 1.5


@pytest.mark.parametrize("seed", range(30))
def test_eer_and_min_dcf_match_exhaustive_threshold_search(seed):
    scores, labels = create_random_trials(seed)
    rates = [
        (np.mean(scores[labels == 0] <= threshold), np.mean(scores[labels == 1] > threshold))
        for threshold in [-np.inf, *sorted(scores)]
    ]
    eer = metrics.equal_error_rate(scores, labels)
    assert eer == pytest.approx(np.mean(min(rates, key=lambda pair: abs(pair[0] - pair[1]))))
    assert metrics.min_dcf(scores, labels) == pytest.approx(
        min(1.9 * miss + false_alarm for miss, false_alarm in rates)
    )
    assert metrics.min_dcf(scores, labels) <= metrics.act_dcf(scores, labels) + 1e-12
    assert metrics.equal_error_rate(np.exp(scores), labels) == eer
    tied = scores.round()
    assert metrics.equal_error_rate(tied, labels) == metrics.equal_error_rate(tied[::-1], labels[::-1])


@pytest.mark.parametrize("seed", range(30))
def test_costs_are_invariant_and_interval_contains_eer(seed):
    scores, labels = create_random_trials(seed, size=2 * seed)
    scores = scores.round(seed % 3)
    real, fake, order = scores[labels == 0], scores[labels == 1], np.random.default_rng(seed).permutation(len(scores))
    bits = -np.log2(1 / (1 + np.exp(-real))).mean() - np.log2(1 / (1 + np.exp(fake))).mean()
    assert metrics.cllr(scores, labels) == pytest.approx(bits / 2) == metrics.cllr(-scores, 1 - labels)
    for metric in (metrics.min_dcf, metrics.act_dcf, metrics.cllr):
        assert metric(scores[order], labels[order]) == pytest.approx(metric(scores, labels))
        # The costs are independent of the class proportions.
        oversampled = np.append(scores, fake), np.append(labels, np.ones(len(fake)))
        assert metric(*oversampled) == pytest.approx(metric(scores, labels))
    low, high = metrics.eer_interval(scores, labels)
    assert 0 <= low <= metrics.equal_error_rate(scores, labels) <= high <= 1
    assert metrics.eer_interval(scores - 100 * labels, labels)[0] == 0


@pytest.mark.parametrize(("seed", "decimals"), [(0, 9), (2, 0)])
def test_interval_approaches_the_percentile_bootstrap(seed, decimals):
    scores, labels = create_random_trials(seed, size=1000)
    scores, rng, resample_count = scores.round(decimals), np.random.default_rng(seed), 2000
    real, fake = (rng.choice(scores[labels == label], (resample_count, sum(labels == label))) for label in (0, 1))
    resamples, resample_labels = np.hstack([real, fake]), np.sort(labels)
    is_fake = resample_labels[np.argsort(resamples, kind="stable")]
    miss_rates, false_alarm_rates = (1 - is_fake).cumsum(1) / real.shape[1], 1 - is_fake.cumsum(1) / fake.shape[1]
    crossings = np.abs(miss_rates - false_alarm_rates).argmin(1)
    eers = (miss_rates + false_alarm_rates)[np.arange(resample_count), crossings] / 2
    assert eers[:5] == pytest.approx([metrics.equal_error_rate(row, resample_labels) for row in resamples[:5]])

    low, high = np.quantile(eers, [0.025, 0.975])
    # One added clip per class, and the sampling noise of the quantiles.
    tolerance = 1 / np.bincount(labels).min() + 0.05 * (high - low)
    assert metrics.eer_interval(scores, labels, 20_000) == pytest.approx((low, high), abs=tolerance)


def test_interval_without_errors_is_the_exact_binomial_bound():
    assert metrics.eer_interval([2, 1, -1], [0, 0, 1])[1] > 0.9
    labels = np.repeat([0, 1], [10, 10_000])
    assert metrics.eer_interval(-labels, labels, 20_000) == pytest.approx((0, 1 - 0.025 ** (1 / 10)), abs=0.01)


@pytest.mark.parametrize(("real_count", "fake_count"), [(1, 2), (5, 5), (4, 100), (60, 60)])
@pytest.mark.parametrize(("eer", "fake_scale"), [(0.001, 1), (0.05, 0.05), (0.3, 1), (0.3, 20)])
def test_interval_covers_the_true_eer(real_count, fake_count, eer, fake_scale):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [real_count, fake_count])
    # Both error rates equal `eer` at the threshold 0.
    samples = (rng.normal(size=(150, len(labels))) - NormalDist().inv_cdf(eer)) * np.where(labels, -fake_scale, 1)
    low, high = np.transpose([metrics.eer_interval(row, labels, 200, seed) for seed, row in enumerate(samples)])
    assert np.mean((low <= eer) & (eer <= high)) >= 0.93


@pytest.mark.parametrize(
    ("scores", "labels", "message"),
    [
        ([1, 2], [0, 0], "both classes"),
        ([1, np.nan], [0, 1], "NaN"),
        ([1], [0, 1], "shapes"),
        ([1, 2], [1, 2], "Labels"),
    ],
)
def test_invalid_input_is_rejected(scores, labels, message):
    with pytest.raises(InvalidArgumentError, match=message):
        metrics.equal_error_rate(scores, labels)


def test_evaluate_library_metric_matches_equal_error_rate(tmp_path):
    from rf_prompt_peft.metrics.eer import EER

    metric = EER(keep_in_memory=True, cache_dir=str(tmp_path))
    # These scores would tie in float32.
    assert metric.compute(predictions=[1 + 1e-12, 1], references=[0, 1]) == {"eer": 0}
    scores, labels = create_random_trials(0)
    assert metric.compute(predictions=scores, references=labels)["eer"] == metrics.equal_error_rate(scores, labels)
