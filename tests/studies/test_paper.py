"""The conditions under which the table shows the paper's values."""

from dataclasses import replace

import pytest
import tiny

from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.data.preparing.paper import PAPER
from rf_prompt_peft.studies import paper
from rf_prompt_peft.training import RunArguments


@pytest.fixture(scope="module")
def rami_tasks():
    def create_clips(mechanism, split):
        real = [(dataset, 0, PAPER["real"][split] // 4) for dataset in PAPER["dataset_tasks"]]
        fake = [(dataset, 1, count) for dataset, count in PAPER["fakes"][mechanism][split].items()]
        return [Clip(f"{mechanism}{n}", "", label, name) for name, label, count in real + fake for n in range(count)]

    return [Task(name, *(create_clips(name, split) for split in ("train", "dev", "eval"))) for name in PAPER["fakes"]]


@pytest.mark.parametrize(
    ("cell_options", "run_options", "num_layers", "expected"),
    [
        ({}, {}, 24, True),
        ({}, {"model_name_or_path": "/models/wav2vec2-xls-r-300m/", "protocol": "5"}, 24, True),
        ({}, {"model_name_or_path": "/hub/models--facebook--wav2vec2-xls-r-300m/snapshots/1a64"}, 24, True),
        ({}, {"model_name_or_path": "facebook/wav2vec2-xls-r-300m@refs/pr/1"}, 24, True),
        ({}, {}, 6, False),
        ({}, {"model_name_or_path": "microsoft/wavlm-large"}, 24, False),
        ({"model_name_or_path": "microsoft/wavlm-large"}, {}, 24, True),
        ({"model_name_or_path": "facebook/wav2vec2-xls-r-1b"}, {}, 24, False),
        ({}, {"protocol": "protocol_2"}, 24, False),
        ({"protocol": "protocol_2"}, {}, 24, True),
        ({}, {"unique_fakes": 100}, 24, False),
        ({"unique_fakes": 100}, {}, 24, True),
        ({}, {"method": "sequential"}, 24, False),
        ({"method": "sequential"}, {}, 24, True),
    ],
)
def test_comparison_requires_matching_method_backbone_and_protocol(
    rami_tasks, cell_options, run_options, num_layers, expected
):
    assert (
        paper.is_comparable_to_paper(cell_options, RunArguments(**cell_options, **run_options), rami_tasks, num_layers)
        is expected
    )


def test_comparison_requires_paper_clip_counts_and_task_order(rami_tasks):
    assert [len(task.eval) for task in rami_tasks] == [10_000] * 4
    missing_one_clip = [replace(rami_tasks[0], dev=rami_tasks[0].dev[1:]), *rami_tasks[1:]]
    for tasks in (missing_one_clip, rami_tasks[::-1], rami_tasks[:3]):
        assert not paper.is_comparable_to_paper({}, RunArguments(), tasks, 24)
    assert not paper.is_comparable_to_paper(
        {"protocol": "protocol_2"}, RunArguments(protocol="protocol_2"), missing_one_clip, 24
    )


def test_paper_values_appear_in_table(run_study_command, read_table, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "_is_rami", lambda tasks: True)
    backbone = tmp_path / "wav2vec2-xls-r-300m"
    tiny.create_backbone(num_hidden_layers=24, **tiny.LOW_FRAME_RATE).save_pretrained(backbone)
    status, stdout, _ = run_study_command("table_1", "--rows", "sequential", "lwf", backbone=backbone)
    assert status == 0 and "(13.445)" in stdout
    paper_values = read_table().filter(like="_paper")
    assert paper_values.loc["sequential"].tolist() == [14.5, 9.12, 13.13, 13.445, 6.433]
    assert paper_values.loc["lwf"].isna().all()
