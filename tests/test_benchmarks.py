"""The speed benchmark's FLOP counts and ratios, and the method comparison's statistics."""

import flops
import method_comparison
import numpy as np
import pandas as pd
import pytest
import tiny
from scipy import stats

from rf_prompt_peft import RFPromptConfig


def test_table_gives_ratio_and_share_of_limit(monkeypatch):
    monkeypatch.setattr(flops, "measure_matmul_rate", {"int8": 200}.get)
    table = flops.format_comparisons([flops.Comparison("scoring", "int8", baseline_seconds=6, seconds=2, flops=100)])
    assert [cell.strip() for cell in table.splitlines()[-1].split("|")[5:8]] == ["3.00x", "25%", "12.0x"]


def test_flop_count_of_memory_layer_includes_attention(tmp_path):
    tiny.create_backbone().save_pretrained(tmp_path)
    one_layer, two_layers = (
        flops.count_flops(str(tmp_path), RFPromptConfig(memory=True, prompts="none", head="none", num_layers=count))
        for count in (1, 2)
    )
    frame_count, hidden_size, intermediate_size = 71, 32, 48
    products_per_frame = hidden_size * (4 * hidden_size + 2 * intermediate_size + 2 * frame_count)
    assert two_layers.scoring - one_layer.scoring == 2 * frame_count * products_per_frame
    assert two_layers.backward == 0


def test_learning_rate_is_selected_on_dev_scores_of_all_seeds(tmp_path):
    scores_by_eer = {0: [4, 3, 2, 1], 50: [4, 2, 3, 1], 100: [1, 2, 3, 4]}
    for rate, seeds, dev_eer, eval_eer in ((0.1, (7, 8), 100, 0), (0.2, (7, 8), 50, 100), (0.3, (7,), 0, 0)):
        for seed in seeds:
            (directory := tmp_path / f"lora/lr-{rate}/seed-{seed}").mkdir(parents=True)
            for name, eer in (("dev_scores.csv", dev_eer), ("scores.csv", eval_eer)):
                pd.DataFrame({"label": [0, 0, 1, 1], "score": scores_by_eer[eer]}).to_csv(directory / name)
    runs = method_comparison.select_learning_rates(method_comparison.find_finished_runs(tmp_path))
    assert runs == {"lora": {seed: tmp_path / f"lora/lr-0.2/seed-{seed}" for seed in (7, 8)}}


def test_interval_without_clip_variance_equals_paired_t_interval():
    by_seed = np.array([1.0, 2.5, -0.5])
    expected = stats.ttest_1samp(by_seed, 0).confidence_interval().high - by_seed.mean()
    assert method_comparison.compute_half_width(np.tile(by_seed[:, None], 5)) == pytest.approx(expected)


def test_interval_without_seed_variance_follows_bootstrap():
    differences = np.tile([0.0, -2, 0, 2], (3, 1))
    assert method_comparison.compute_half_width(differences) == pytest.approx(1.96 * 2, rel=1e-3)
