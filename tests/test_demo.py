import json

import pytest

from rf_prompt_cli import main
from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.demo import CORPUS_DIRECTORY


def test_corpus_is_small_and_languages_are_balanced_across_labels():
    assert sum(path.stat().st_size for path in CORPUS_DIRECTORY.rglob("*") if path.is_file()) < 8_000_000
    for task in load_tasks(str(CORPUS_DIRECTORY)):
        for split in (task.train, task.dev, task.eval):
            real, fake = (sorted(clip.dataset for clip in split if clip.label == label) for label in (0, 1))
            assert real == fake and all(real)


@pytest.mark.usefixtures("no_report")
def test_demo_runs_four_tasks_and_prints_next_steps(low_frame_rate_backbone, tmp_path, capsys):
    options = f"--model_name_or_path={low_frame_rate_backbone}", "--precision=float32", "--method=memory"
    assert main(["demo", f"--output_dir={tmp_path}", *options]) == 0
    assert len(json.loads((tmp_path / "results.json").read_text())["eer_matrix"]) == 4
    output = capsys.readouterr().out
    assert f"rf-prompt score {tmp_path}/adapter" in output and "no benchmark" in output
