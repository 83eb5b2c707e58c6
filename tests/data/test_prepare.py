import shutil

import pandas as pd
import pytest

from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.errors import DatasetError, FormatVersionError


def test_custom_pool_is_prepared(write_pool, run_prepare, load_protocol, tmp_path):
    status, stdout, _ = run_prepare("--pool", write_pool())
    assert status == 0 and "12 (4 + 8)" in stdout
    train = load_protocol()["train"]
    assert train.features["label"].names == ["real", "fake"]
    assert sorted(set(train["task"])) == ["b0_tts", "b1_vc"] and train[0]["path"].startswith("audio/")
    tasks = load_tasks(str(tmp_path / "out"), "protocol_1")
    assert [(task.name, len(task.eval)) for task in tasks] == [("a0_books", 12), ("a1_calls", 12)]


def test_preparing_again_replaces_stale_rows(write_pool, run_prepare, load_protocol, tmp_path):
    run_prepare("--pool", write_pool())
    assert set(load_protocol("rami")["test"]["dataset"]) == {"books", "calls"}
    (tmp_path / "out" / "rami" / "notes.txt").write_text("user content")
    run_prepare("--pool", write_pool(lambda rows: rows[rows["dataset"] == "books"]))
    assert set(load_protocol("rami")["test"]["dataset"]) == {"books"}
    assert len(list((tmp_path / "out" / "rami").iterdir())) == 4 and not (tmp_path / "out" / "protocol_2").exists()
    before = list(load_protocol("rami")["test"]["utt_id"])
    run_prepare("--pool", tmp_path / "pool.csv", "--seed", 1)
    assert list(load_protocol("rami")["test"]["utt_id"]) != before


def test_prepared_dataset_is_relocatable(write_pool, run_prepare, tmp_path):
    run_prepare("--pool", write_pool(lambda rows: rows.assign(audio_path=f"{tmp_path}/" + rows["audio_path"])))
    moved = shutil.move(tmp_path / "out", tmp_path / "other" / "location")
    audio = shutil.move(tmp_path / "audio", tmp_path / "disk" / "audio")
    with pytest.raises(DatasetError, match="`data_root`"):
        load_tasks(str(moved))
    assert load_tasks(str(moved), data_root=str(audio.parent))[0].train[0].path.startswith(str(audio))


def test_saved_paths_are_below_the_data_root(write_pool, run_prepare, load_protocol, tmp_path):
    (tmp_path / "lists").mkdir()
    pool = shutil.move(write_pool(lambda rows: rows.assign(audio_path="../" + rows["audio_path"])), tmp_path / "lists")
    assert "outside the data root" in run_prepare("--pool", pool, "--data_root", tmp_path / "lists")[2]
    assert run_prepare("--pool", pool)[0] == 0
    assert "/" not in load_protocol()["train"][0]["path"] and len(load_tasks(str(tmp_path / "out"))) == 2


def test_all_pool_errors_are_reported_together(write_pool, run_prepare, tmp_path):
    def corrupt_rows(rows):
        rows.loc[rows["generator"] == "g2", "mechanism"] = ""
        rows.loc[0, "split"] = "holdout"
        rows.loc[1, "audio_path"] = "absent.wav"
        return pd.concat([rows, rows.iloc[[2]].assign(split="test")])

    status, stdout, stderr = run_prepare("--pool", write_pool(corrupt_rows))
    assert (status, stdout) == (1, "") and not (tmp_path / "out").exists()
    for fragment in (
        "line 2 has 'holdout'",
        "books/g2 (12 clips)",
        "absent.wav",
        "calls/002train- (in train and eval)",
    ):
        assert fragment in stderr


def test_pool_without_feasible_protocol_is_rejected(write_pool, run_prepare):
    status, _, stderr = run_prepare("--pool", write_pool(lambda rows: rows[rows["split"] != "dev"]))
    assert status == 1 and "b0_tts/dev has no real clip" in stderr


def test_table_6_fills_in_mechanisms(write_pool, run_prepare, load_protocol):
    names = {"dataset": {"calls": "ASV19_LA", "books": "asvspoof5_track1"}, "generator": {"g1": "A02", "g2": "a12"}}
    run_prepare("--pool", write_pool(lambda rows: rows.replace(names).drop(columns="mechanism")))
    fakes = load_protocol()["train"].to_pandas().query("label == 1")
    assert fakes.groupby(["dataset", "generator"])["mechanism"].first().tolist() == ["M1", "M2", "M2", "M1"]


def test_card_does_not_render_names_as_markup(write_pool, run_prepare, tmp_path):
    run_prepare(
        "--pool",
        write_pool(lambda rows: rows.replace({"dataset": {"books": "<b>x</b>\n# [y](z) {{ protocol }}\x1b[2J"}})),
    )
    lines = [line for line in (tmp_path / "out/README.md").read_text().splitlines() if "<b>" in line or "[y]" in line]
    assert lines and all(line.startswith("    ") and r"\n# [y](z) {{ protocol }}\x1b[2J" in line for line in lines)


@pytest.mark.parametrize("content", ["notes", "---\n[invalid\n---\n", "---\ntags: []\n---\nrf_prompt_format: 1"])
def test_unrelated_readme_is_not_overwritten(write_pool, run_prepare, tmp_path, content):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "README.md").write_text(content)
    status, _, stderr = run_prepare("--pool", write_pool())
    assert status == 1 and "Choose another --output_dir" in stderr
    assert [file.read_text() for file in (tmp_path / "out").iterdir()] == [content]


def test_card_loads_with_bom_and_crlf(write_pool, run_prepare, tmp_path):
    run_prepare("--pool", write_pool())
    expected = load_tasks(str(tmp_path / "out"))
    card = tmp_path / "out" / "README.md"
    card.write_text(card.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_tasks(str(tmp_path / "out")) == expected


@pytest.mark.parametrize("metadata", ["rf_prompt_format: 1", "rf_prompt_format: [", "- rf_prompt_format: 1"])
def test_corrupt_card_is_rejected(tmp_path, metadata):
    (tmp_path / "README.md").write_text(f"---\n{metadata}\n---\n")
    with pytest.raises(DatasetError, match=r"README\.md is corrupt"):
        load_tasks(str(tmp_path))


def test_newer_and_corrupt_datasets_are_rejected(write_pool, run_prepare, tmp_path):
    run_prepare("--pool", write_pool())
    next((tmp_path / "out" / "rami").iterdir()).write_text("truncated")
    with pytest.raises(DatasetError, match=r"\.parquet is corrupt"):
        load_tasks(str(tmp_path / "out"))
    card = tmp_path / "out" / "README.md"
    card.write_text(card.read_text().replace("rf_prompt_format: 1", "rf_prompt_format: 2"))
    with pytest.raises(FormatVersionError, match=r"format version 2.*Upgrade"):
        load_tasks(str(tmp_path / "out"))


def test_mini_rami_pool_reproduces_its_task_sizes(shared, run_prepare, tmp_path):
    status, stdout, _ = run_prepare("--pool", shared / "minirami" / "pool.csv")
    assert status == 0 and "No protocol_2" in stdout and "8 datasets" in stdout
    sizes = [
        [(task.name, len(task.train), len(task.dev), len(task.eval)) for task in load_tasks(str(directory))]
        for directory in (tmp_path / "out", shared / "minirami" / "rami")
    ]
    assert sizes[0] == sizes[1]
