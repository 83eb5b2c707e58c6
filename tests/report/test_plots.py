from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest
import torch

from rf_prompt_peft.report import error_plots, expert_plots
from rf_prompt_peft.report.expert_plots import compute_pairwise_overlap, compute_pca
from rf_prompt_peft.report.names import truncate_label
from rf_prompt_peft.report.reading import BankTensors, read_run


def test_overlap_is_fraction_of_common_directions():
    basis = torch.eye(6)
    # (expert, layer, token, hidden). The second expert shares both directions in one layer, and one in the other.
    experts = torch.stack([basis[[[0, 1], [0, 1]], :], basis[[[1, 0], [1, 2]], :], basis[[[4, 5], [4, 5]], :]])
    mixed = torch.tensor([[2.0, 1], [0, 3]]) @ experts
    assert compute_pairwise_overlap(mixed) == pytest.approx(
        np.array([[1, 0.75, 0], [0.75, 1, 0], [0, 0, 1]]), abs=1e-6
    )


def test_pca_is_fitted_jointly_to_experts_and_residuals():
    experts, residuals = tokens = torch.randn(2, 3, 4, 5, 16, generator=torch.Generator().manual_seed(0))
    points, variance_ratios = compute_pca(BankTensors(7 * experts, residuals, [None, 0, 1]))
    rows = tokens.reshape(-1, 16).double().numpy()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    variances, directions = np.linalg.eigh(np.cov(rows.T))
    assert variance_ratios == pytest.approx(variances[:-3:-1] / variances.sum(), rel=1e-4)
    expected = (rows - rows.mean(axis=0)) @ directions[:, :-3:-1]
    assert np.abs(points) == pytest.approx(np.abs(expected).reshape(2, 3, 20, 2), abs=1e-3)


def test_residual_is_expert_minus_parent(create_run):
    bank = read_run(*create_run(bank_shape=(2, 8), tasks=list("abcd"))).bank
    assert bank.parents == [None, 0, 0, 1]
    assert bank.residuals[0].equal(bank.experts[0])
    assert bank.residuals[3].equal(bank.experts[3] - bank.experts[1])


def test_det_points_are_normal_deviates_of_error_rates():
    trials = pd.DataFrame({"score": [0, 1, 2, 3, 4, 5], "label": [1, 1, 1, 0, 1, 0]})
    rates = [(0.99, 0.01), (0.75, 0.01), (0.5, 0.01), (0.25, 0.01), (0.25, 0.5), (0.01, 0.5), (0.01, 0.99)]
    assert error_plots.compute_det_points(trials, 0.01) == pytest.approx(
        np.vectorize(NormalDist().inv_cdf)(rates), abs=0.005
    )


def test_det_points_are_deduplicated():
    labels = np.arange(200_000) % 2
    trials = pd.DataFrame({"score": np.random.default_rng(0).normal(-2 * labels), "label": labels})
    points = error_plots.compute_det_points(trials, 1e-4)
    assert len(points) < 1500
    # Two unit normal distributions with means 2 apart give the line x + y = -2.
    assert points[np.abs(points).max(axis=1) < 2.5].sum(axis=1) == pytest.approx(-2, abs=0.06)


def test_learning_curves_concatenate_tasks_and_mark_best_epochs(create_run):
    run = read_run(*create_run(tasks=["a", "b"]))
    curve, best_markers = error_plots.plot_learning_curves(run, ["dev_eer"], "EER").lines
    gap = [np.nan, np.nan]
    np.testing.assert_equal(curve.get_xydata(), [[1, 20], [2, 19], [3, 18], gap, [5, 20], [6, 19], [7, 18], gap])
    assert best_markers.get_xydata().tolist() == [[2, 19], [6, 19]]


def test_histogram_counts_every_clip_of_each_class(create_run):
    axes = error_plots.plot_score_histogram(read_run(*create_run(d_prime=20)))
    real, fake = (bars.get_data() for bars in axes.patches)
    assert real.values[real.edges[1:] > 0].sum() == pytest.approx(100)
    assert fake.values[fake.edges[:-1] < 0].sum() == pytest.approx(100)


def test_truncate_label_keeps_both_ends():
    assert truncate_label("abcdefghij", 10) == "abcdefghij"
    assert truncate_label("abcdefghijk", 9) == "abcd…hijk"
    assert truncate_label("一二三四五六", 9) == "一二…五六"


def test_trials_match_tasks_after_sorting_and_unicode_normalization(create_run):
    directory, results = create_run(tasks=["b", "a", "ce\N{COMBINING ACUTE ACCENT}"])
    pd.read_csv(directory / "task-3/scores.csv").sort_values("task").to_csv(
        directory / "task-3/scores.csv", index=False
    )
    assert [set(trials["task"]) for trials in read_run(directory, results).split_trials_by_task()] == [
        {"b"},
        {"a"},
        {"cé"},
    ]


def test_inheritance_tree_is_in_depth_first_order():
    axes = expert_plots.plot_inheritance_tree([None, 0, 0, 1], list("abcd"))
    assert [label.get_text() for label in axes.get_yticklabels()] == list("abdc")
    endpoints = [line.get_xydata()[[0, -1]].tolist() for line in axes.lines]
    assert endpoints == [[[0, 0], [1, 1]], [[0, 0], [1, 3]], [[1, 1], [2, 2]]]
