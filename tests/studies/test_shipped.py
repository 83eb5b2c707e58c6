"""Every study of the paper, from its file to its table, with tiny models and datasets."""

import json
import re
from statistics import fmean

import pandas as pd
import pytest
import tiny

from rf_prompt_cli import main
from rf_prompt_peft.methods import METHODS
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.studies import SHIPPED_STUDIES, read_study


@pytest.fixture
def read_results(tmp_path):
    return lambda run_directory: json.loads((tmp_path / "out" / run_directory / "seed-2026/results.json").read_text())


def get_settings(read_results, rows, *names):
    return [tuple(read_results(row)["settings"][name] for name in names) for row in rows]


def test_every_shipped_study_has_a_test():
    assert {f"test_{name}" for name in SHIPPED_STUDIES} <= set(globals())


@pytest.mark.slow
def test_table_1(run_study_command, read_table, read_results, tmp_path):
    status, stdout, stderr = run_study_command("table_1")
    assert status == 0, stderr
    assert stdout == (tmp_path / "out/table.md").read_text()
    assert sorted(read_table().index) == sorted(METHODS)
    for method, row in read_table().iterrows():
        run = read_results(method)
        assert run["settings"]["method"] == method
        assert [row.eer_t1_mean, row.eer_t2_mean, row.pooled_eer_mean] == [
            *run["eer_matrix"][-1],
            run["pooled_eer"],
        ]
    assert read_table().index[read_table().average_forgetting_mean.isna()].tolist() == ["joint"]
    assert "paper" not in stdout


@pytest.mark.slow
def test_table_2(run_study_command, read_table, read_results, tmp_path):
    clips = [
        (f"{dataset}-{split}-{mechanism}-{n}", label, dataset, mechanism, mechanism, split)
        for dataset in ("books", "calls")
        for split in ("train", "dev", "eval")
        for label, mechanism, count in ((0, "", 4), (1, "tts", 1 + (dataset == "books")), (1, "vc", 1))
        for n in range(count)
    ]
    pool = pd.DataFrame(clips, columns=["utt_id", "label", "dataset", "generator", "mechanism", "split"])
    pool.assign(audio_path=pool.utt_id + ".wav").to_csv(tmp_path / "pool.csv", index=False)
    for number, clip in enumerate(pool.itertuples()):
        tiny.write_clip(tmp_path / f"{clip.utt_id}.wav", clip.label, seed=number)
    assert main(["prepare", "--pool", str(tmp_path / "pool.csv"), "--output_dir", str(tmp_path / "prepared")]) == 0

    status, _, stderr = run_study_command("table_2", "--dataset", tmp_path / "prepared", "--method", "sequential")
    assert status == 0, stderr
    assert read_table().n.tolist() == [1] * 5
    scores = {row: pd.read_csv(tmp_path / "out" / row / "seed-2026/scores.csv") for row in read_table().index}
    rami_tasks = scores["rami"].set_index("utt_id").task
    for row, trials in scores.items():
        groups = trials.groupby(trials.utt_id.map(rami_tasks))
        common = fmean(100 * equal_error_rate(group.score, group.label) for _, group in groups)
        assert read_table().common_average_eer_mean[row] == pytest.approx(common)
    assert read_results("protocol_1")["tasks"] != read_results("rami")["tasks"]


@pytest.mark.slow
def test_table_3(run_study_command, read_table, read_results):
    assert run_study_command("table_3")[0] == 0
    names = "real_loss_weight", "orthogonality_loss_weight", "routing", "orthogonal_init"
    assert get_settings(read_results, read_table().index, *names) == [
        (1, 0.1, "soft", True),
        (0, 0.1, "soft", True),
        (1, 0, "soft", True),
        (1, 0.1, "uniform", True),
        (1, 0.1, "soft", False),
    ]


@pytest.mark.slow
def test_table_9(run_study_command, read_table, read_results):
    assert run_study_command("table_9")[0] == 0
    names = "real_loss", "real_loss_weight", "inherit_expert", "orthogonality_loss_weight"
    assert get_settings(read_results, read_table().index, *names) == [
        ("anchor", 0, False, 0),
        ("anchor", 0, True, 0.1),
        ("distillation", 1, True, 0.1),
        ("anchor", 1, False, 0.1),
        ("anchor", 1, True, 0.1),
    ]


@pytest.mark.slow
def test_table_10(run_study_command, read_table, read_results):
    assert run_study_command("table_10")[0] == 0
    assert run_study_command("table_10", "--unique_fakes", 1, "--rows", "ewc")[0] == 0
    assert read_table().n.groupby("column").sum().to_dict() == {"100": 0, "500": 0, "1000": 0, "all": 5, "1": 1}
    # Two fakes a task are within every limit that the paper uses.
    assert read_table().note["rwm", "500"] == "same as rwm / all"
    assert get_settings(read_results, ["ewc/all", "ewc/1"], "method", "unique_fakes") == [("ewc", None), ("ewc", 1)]


@pytest.mark.slow
def test_figure_5(run_study_command, read_table, read_results, tmp_path):
    tiny.create_backbone(num_hidden_layers=8, **tiny.LOW_FRAME_RATE).save_pretrained(tmp_path / "deep")
    assert run_study_command("figure_5", backbone=tmp_path / "deep")[0] == 0
    executed_rows = read_table().index[read_table().n == 1].tolist()
    assert executed_rows == ["real_4", "fake_4", "all_layers"]
    assert get_settings(read_results, executed_rows, "real_loss_layers", "orthogonality_loss_layers") == [
        (4, None),
        (None, 4),
        (None,) * 2,
    ]
    assert read_table().note.drop(executed_rows).tolist() == ["same as all_layers"] * 8


@pytest.mark.slow
def test_figure_9(run_study_command, read_table, read_results):
    assert run_study_command("figure_9")[0] == 0
    tokens = get_settings(read_results, read_table().index, "num_real_tokens", "num_fake_tokens")
    assert tokens == [(1, 1), (3, 3), (5, 5), (10, 10)]


@pytest.mark.slow
def test_figure_10(run_study_command, read_table, read_results, tmp_path, monkeypatch):
    # A local directory shadows the Hub model with the same name.
    monkeypatch.chdir(tmp_path)
    backbones = [column["model_name_or_path"] for column in read_study("figure_10").columns.values()]
    for seed, (name, family) in enumerate(zip(backbones, ("wavlm-large", "w2v-bert", "xls-r", "xls-r"), strict=True)):
        tiny.create_backbone(family, seed=seed).save_pretrained(name)
    status, _, stderr = run_study_command("figure_10", "--num_layers", 1, backbone=None)
    assert status == 0, stderr
    assert get_settings(read_results, map("/".join, read_table().index), "model_name_or_path", "method") == [
        (str(tmp_path / name), method) for name in backbones for method in ("sequential", "rf_prompt")
    ]


def test_figure_10_anchors_24_layers(run_study_command, read_results, low_frame_rate_backbone):
    assert run_study_command("figure_10", "--rows", "rf_prompt")[0] == 0
    settings = read_results(f"rf_prompt/{low_frame_rate_backbone.name}")["settings"]
    assert (settings["real_loss_layers"], settings["orthogonality_loss_layers"]) == (24, None)


def test_figure_10_has_no_paper_value_for_wavlm_large():
    assert [cell.column for cell in read_study("figure_10").paper] == ["w2v_bert", "xls_r_1b", "xls_r_2b"]


def test_figure_10_adds_column_for_another_backbone(run_study_command, read_table, low_frame_rate_backbone):
    assert run_study_command("figure_10", "--rows", "sequential")[0] == 0
    assert read_table().index[read_table().n == 1].tolist() == [("sequential", low_frame_rate_backbone.name)]


@pytest.mark.parametrize("name", ["table_1", "table_2", "table_3", "table_9", "table_10"])
def test_shipped_paper_values_match_paper_text(shared, name):
    # Text extraction removed the spaces between many cells.
    text = re.sub(r"\s", "", (shared / "spec/paper.txt").read_text())
    for values in read_study(name).paper.values():
        by_task = [f"{eer:.2f}" for eer in values.pop("tasks", [])]
        assert "".join([*by_task, *(f"{value:.3f}" for value in values.values())]) in text
