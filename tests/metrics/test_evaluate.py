import json

import numpy as np
import pandas as pd
import pytest

from rf_prompt_cli import main
from rf_prompt_peft.data import Clip, Task
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError
from rf_prompt_peft.metrics import compute_eval_metrics, equal_error_rate, evaluate_scores, write_scores

# These trials have an EER of 1/3.
TRIALS = [(f"u{index}", score, "spoof" if index > 2 else "bonafide") for index, score in enumerate([9, 8, 4, 6, 3, 1])]
# Each format is a header and a row template.
KEY_FORMATS = {
    "asvspoof2019": ("", "S {id} - A01 {label}"),
    "asvspoof2021_la": ("", "S {id} alaw ita_tx A07 {label} notrim eval"),
    "asvspoof2021_df": ("", "S {id} nocodec asvspoof A14 {label} notrim eval traditional_vocoder - - - -"),
    "asvspoof5": ("", "S {id} F C05 2 E_1 AC1 A26 {label} -"),
    "asvspoof5_key": ("filename\tcm-label\n", "{id}\t{label}"),
    "in_the_wild": ("file,speaker,label\n", "{id}.wav,Alec Guinness,{label}"),
    "codecfake": ("", "{id}.wav {label} 0"),
}
SCORE_FORMATS = {
    "asvspoof2021": ("", "{id} {score}"),
    "asvspoof5": ("filename\tcm-score\n", "{id}\t{score}"),
    "atadd": ("name,score\n", "{id}.flac,{score}"),
    "rf_prompt_score": ("path,verdict,fake_probability,score\n", "C:\\audio\\{id}.wav,real,0.5,{score}"),
}
LABELED_FORMATS = {
    "asvspoof2019": ("", "{id} A01 {label} {score}"),
    "codecfake": ("", "{id}.wav {score} {label}"),
    "authors": ("utt_id,label,score_real,native_task\n", "{id},{label},0.{score},B0"),
}


@pytest.fixture
def write_trials(tmp_path):
    def write_rows(name, file_format, trials=TRIALS, extra_lines=""):
        header, template = file_format
        rows = "".join(template.format(id=utt_id, score=score, label=label) + "\n" for utt_id, score, label in trials)
        (tmp_path / name).write_text(header + rows + extra_lines)
        return tmp_path / name

    return write_rows


@pytest.fixture
def finished_run(tmp_path):
    """A run directory of two tasks whose datasets use the same ids, its tasks, and the scores after each task."""
    tasks = [
        Task(
            name,
            [],
            [],
            [Clip(f"=00 {index}", f"/{name}/{index}.wav", index % 2, name, f"g{index % 4}") for index in range(40)],
        )
        for name in ("zoo", "@home")
    ]
    scores = (np.random.default_rng(0).normal(size=(2, 80)) + np.tile([1, -1], 40)).astype(np.float32)
    for name, row in (("task-1", 0), ("task-2", 1), ("", 1)):
        write_scores(tmp_path / "run" / name / "scores.csv", tasks, scores[row])
    return tmp_path / "run", tasks, scores


@pytest.mark.parametrize(("scores", "key"), [(scores, key) for scores in SCORE_FORMATS for key in KEY_FORMATS])
def test_scores_join_their_key_on_the_id(write_trials, scores, key):
    result = evaluate_scores(
        write_trials("scores.txt", SCORE_FORMATS[scores]), write_trials("key.txt", KEY_FORMATS[key], TRIALS[::-1])
    )
    assert result.metrics["eer"] == pytest.approx(100 / 3)


@pytest.mark.parametrize("format_name", LABELED_FORMATS)
def test_labeled_scores_need_no_key(write_trials, format_name):
    assert evaluate_scores(write_trials("scores.txt", LABELED_FORMATS[format_name])).metrics["eer"] == pytest.approx(
        100 / 3
    )


def test_missing_and_repeated_ids_are_rejected(write_trials):
    scores = write_trials("scores.txt", SCORE_FORMATS["asvspoof2021"], TRIALS[1:], "u1 0\nother 0\n")
    with pytest.raises(DatasetError, match=r"(?s)repeats \(1\): u1 \(line 6\).*lacks \(1\): other.*score \(1\): u0"):
        evaluate_scores(scores, write_trials("key.txt", KEY_FORMATS["asvspoof2019"]))
    with pytest.raises(InvalidArgumentError, match="`key`"):
        evaluate_scores(scores)
    with pytest.raises(DatasetError, match="repeats"):
        evaluate_scores(write_trials("scores.txt", LABELED_FORMATS["authors"], TRIALS * 2))
    with pytest.raises(DatasetError, match="label differently"):
        key = write_trials("key.txt", KEY_FORMATS["asvspoof2019"], [("u0", 0, "spoof"), *TRIALS[1:]])
        evaluate_scores(write_trials("scores.txt", LABELED_FORMATS["authors"]), key)


def test_subset_is_selected_and_reported(write_trials, capsys):
    key = write_trials(
        "key.txt", KEY_FORMATS["asvspoof2021_la"], extra_lines="S p alaw ita_tx A07 spoof notrim progress\n"
    )
    for extra_lines in ("", "p 99\n"):
        scores = write_trials("scores.txt", SCORE_FORMATS["asvspoof2021"], extra_lines=extra_lines)
        assert main(["evaluate", str(scores), "--key", str(key)]) == 0
        assert "3 real, 3 fake (subset: eval)" in capsys.readouterr().out
    assert evaluate_scores(scores, key, "all").metrics["fake"] == 4
    with pytest.raises(InvalidArgumentError, match="one of: all, eval, progress"):
        evaluate_scores(scores, key, "hidden")


def test_inverted_scores_log_a_warning_and_are_not_negated(finished_run, caplog):
    run_directory, tasks, scores = finished_run
    write_scores(run_directory / "inverted.csv", tasks, -scores[1])
    assert evaluate_scores(run_directory / "inverted.csv").metrics["eer"] > 50 and "look inverted" in caplog.text
    caplog.clear()
    corrected = evaluate_scores(run_directory / "inverted.csv", higher_is_fake=True).metrics
    assert corrected["eer"] == compute_eval_metrics(tasks, scores[1])["eer"] and not caplog.text


def test_run_directory_metrics_match_recorded_metrics(finished_run, capsys):
    run_directory, tasks, scores = finished_run
    assert main(["evaluate", str(run_directory), "--json"]) == 0
    result, labels = json.loads(capsys.readouterr().out), np.tile([0, 1], 40)
    assert result.items() >= compute_eval_metrics(tasks, scores[1]).items()
    eers = [[100 * equal_error_rate(task_scores, labels[:40]) for task_scores in row.reshape(2, 40)] for row in scores]
    assert result["eer_matrix"] == [eers[0][:1], eers[1]] and result["by_dataset"]["@home"]["eer"] == eers[1][1]
    is_selected = (labels == 0) | np.isin(np.arange(80), np.arange(3, 40, 4))
    expected = 100 * equal_error_rate(scores[1][is_selected], labels[is_selected])
    assert result["by_generator"]["zoo/g3"] == {"real": 40, "fake": 10, "eer": expected}

    table = pd.read_csv(run_directory / "scores.csv", float_precision="round_trip")
    assert (table["score"] == scores[1]).all() and table["utt_id"][0] == "'=00 0"
    assert ((table["verdict"] == "fake") == (scores[1] < 0)).all()
    assert np.allclose(table["fake_probability"], 1 / (1 + np.exp(scores[1])))


def test_text_output_keeps_names_as_text(tmp_path, capsys):
    rows = ["1,real,1e5,007", "-1,fake,1e5,007", "2,real,1.50,a\x1b[2Jb"]
    (tmp_path / "scores.csv").write_text("\n".join(["score,label,task,dataset", *rows]))
    assert main(["evaluate", str(tmp_path / "scores.csv")]) == 0
    _, by_task, by_dataset = capsys.readouterr().out.split("\n\n")
    assert by_task.split()[5:] == ["1e5", "1", "1", "0.000", "1.50", "1", "0", "-"]
    assert by_dataset.split()[5:] == ["007", "1", "1", "0.000", r"a\x1b[2Jb", "1", "0", "-"]


def test_common_average_regroups_the_scores(finished_run, tmp_path):
    run_directory, tasks, scores = finished_run
    clips = pd.DataFrame(tasks[0].eval + tasks[1].eval).assign(score=scores[1])
    groups = {"b0": clips[10:24], "b1": clips.drop(range(10, 24))}
    for name, rows in groups.items():
        (tmp_path / "rami" / name).mkdir(parents=True)
        for split in ("train", "dev", "eval"):
            rows.to_csv(tmp_path / "rami" / name / f"{split}.csv", index=False)
    expected = np.mean([100 * equal_error_rate(rows["score"], rows["label"]) for rows in groups.values()])
    result = evaluate_scores(run_directory, common_groups=str(tmp_path / "rami")).metrics
    assert result["common_average_eer"] == pytest.approx(expected) != result["average_eer"]


def test_export_writes_official_formats_and_does_not_overwrite(finished_run, tmp_path, capsys):
    run_directory, tasks, scores = finished_run
    output_dir, expected = tmp_path / "official", compute_eval_metrics(tasks, scores[1])["cllr"]
    command = ["evaluate", str(run_directory), "--export", str(output_dir)]
    assert main(command) == main(command) == 0
    name, score = "zoo/%3D00%200", float(scores[1][0])
    assert {file.name: file.read_text().split("\n")[0] for file in output_dir.iterdir()} == {
        "asvspoof2019_scores.txt": f"{name} - bonafide {score}",
        "asvspoof2021_scores.txt": f"{name} {score}",
        "asvspoof5_scores.tsv": "filename\tcm-score",
        "asvspoof5_key.tsv": "filename\tcm-label",
    }
    for file in output_dir.glob("*_scores.*"):
        assert evaluate_scores(file, output_dir / "asvspoof5_key.tsv").metrics["cllr"] == expected
    (output_dir / "asvspoof5_key.tsv").write_text("user content")
    assert main(command) == 1 and (output_dir / "asvspoof5_key.tsv").read_text() == "user content"


@pytest.mark.parametrize(
    ("key", "trial"),
    [
        ("asvspoof2021/quoted/LA/CM/trial_metadata.txt", "LA_E_6866159"),
        ("asvspoof2021/quoted/DF/CM/trial_metadata.txt", "DF_E_2000024"),
        ("in_the_wild/quoted/meta.csv", "1"),
    ],
)
def test_excerpts_of_official_keys_are_parsed(shared, write_trials, key, trial):
    scores = write_trials("scores.txt", SCORE_FORMATS["asvspoof2021"], [(trial, 0, "")])
    with pytest.raises(DatasetError, match=r"^Ids in \S+ that have no score") as error:
        evaluate_scores(scores, shared / "corpora" / key)
    assert f" {trial}," not in str(error.value)
