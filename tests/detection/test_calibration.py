import json

import numpy as np
import pytest

from rf_prompt_peft.calibration import compute_d_prime, fit_calibration
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.data import load_tasks

LABELS = np.repeat([0, 1], 20_000)
DIFFERENCES = np.random.default_rng(0).normal(np.where(LABELS, 3, 9), 2)


def test_single_task_gives_likelihood_ratio():
    assert fit_calibration(DIFFERENCES, LABELS, []) == pytest.approx((6 / 4, -6 * 6 / 4), rel=0.02)


def test_weak_earlier_tasks_reduce_scale_and_keep_threshold():
    alone, strong, weak = (fit_calibration(DIFFERENCES, LABELS, earlier) for earlier in ([], [4, None], [0.5, -1]))
    assert alone[0] > strong[0] > weak[0] > 0
    assert weak[1] / weak[0] == pytest.approx(alone[1] / alone[0])


@pytest.mark.parametrize("differences", [[5, -5], [-5, 5], [1, 1]], ids=["perfect", "inverted", "constant"])
def test_one_clip_per_class_keeps_ranking_and_bounds_confidence(differences):
    scale, offset = fit_calibration(np.float32(differences), np.array([0, 1]), [])
    assert scale > 0 and abs(scale * differences[0] + offset) <= 12.6


def test_run_calibrates_on_all_dev_splits_and_records_history(run, detector, tiny_dataset):
    first_dev, second_dev = (task.dev for task in load_tasks(str(tiny_dataset)))
    dev, config = [*first_dev, *second_dev], detector.model.layer.config
    scores = np.array([result.score for result in detector.score([clip.path for clip in dev], first_window=True)])
    differences, labels = (scores - config.score_offset) / config.score_scale, np.array([clip.label for clip in dev])
    first, second = DetectorCheckpoint(run / "adapter").read_history().tasks
    expected = fit_calibration(differences, labels, [])
    assert (config.score_scale, config.score_offset) == pytest.approx(expected, rel=1e-2)
    second_d_prime = compute_d_prime(differences[len(first_dev) :], labels[len(first_dev) :])
    assert second.separation == pytest.approx(second_d_prime, rel=1e-2)
    assert [first.eers, second.eers] == json.loads((run / "results.json").read_text())["eer_matrix"]
    assert (first.parent, second.parent) == (None, 1)
