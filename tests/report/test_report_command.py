import json

import pytest
import tiny
from PIL import Image

from rf_prompt_cli import main
from rf_prompt_peft.report import write_run_report


def run_report_command(*arguments):
    return main(["report", *map(str, arguments)])


def test_report_of_trained_run(tiny_dataset, low_frame_rate_backbone, tmp_path, capsys):
    assert main(tiny.build_train_command(tiny_dataset, low_frame_rate_backbone, tmp_path)) == 0
    capsys.readouterr()
    assert run_report_command(tmp_path) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.html'}\n"
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{json.loads((tmp_path / 'results.json').read_text())['pooled_eer']:.2f}%" in page
    assert ">from 1<" in page and "Overlap of residuals" in page
    assert str(tiny_dataset) not in page and str(low_frame_rate_backbone) not in page


def test_comparison_defaults_to_working_directory_and_is_overwritable(create_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        create_run(name, epochs=0, generators=())
    assert run_report_command("a", "b") == run_report_command("a", "b", "c") == 0
    assert "3 runs side by side" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert not list(tmp_path.glob("*/report.html"))


def test_figures_are_exported(create_run, tmp_path):
    runs = [create_run(name, epochs=0, generators=(), tasks=["声码器"])[0] for name in ("a/x", "b/x")]
    figures = tmp_path / "new/figures"
    assert run_report_command(*runs, "--output", tmp_path / "new/page.html", "--figures", figures) == 0
    per_run_stems = [
        f"{run}-{name}" for run in ("1-a-x", "2-b-x") for name in ("eer-matrix", "scores", "scores-by-task")
    ]
    names = {f"{name}.{suffix}" for name in ("pooled-eer", "det", *per_run_stems) for suffix in ("png", "pdf")}
    assert {path.name for path in figures.iterdir()} == names
    assert (figures / "det.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(figures / "det.png") as image:
        assert image.width == 1040


def test_unrelated_files_are_not_overwritten(create_run, tmp_path, capsys):
    directory, results = create_run(epochs=0, generators=())
    figures = tmp_path / "figures"
    assert (
        run_report_command(directory, "--figures", figures) == run_report_command(directory, "--figures", figures) == 0
    )

    for path in (figures / "det.pdf", directory / "report.html"):
        path.write_text("user content")
        assert run_report_command(directory, "--figures", figures) == 1
        assert f"{path} exists and is not a report" in capsys.readouterr().err
        assert path.read_text() == "user content"
    assert (
        run_report_command(directory, "--output", figures)
        == run_report_command(directory, "--output", directory / "results.json")
        == 1
    )
    assert run_report_command(directory, "--output", tmp_path / "page.html", "--figures", directory / "run.json") == 1
    assert "Pass a directory as --figures" in capsys.readouterr().err

    write_run_report(directory, results)
    assert (directory / "report.html").read_text() == "user content"


def test_report_of_earlier_release_is_overwritten(create_run):
    directory, _ = create_run(epochs=0, generators=())
    (directory / "report.html").write_text('<meta name="generator" content="Written by rf_prompt_peft.report">')
    assert run_report_command(directory) == 0
    assert "<svg" in (directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("run_path", "file_name", "content", "expected_message"),
    [
        ("absent", None, None, "is not a directory"),
        ("run/results.json", None, None, "is not a directory"),
        (".", None, None, "is not a run, but contains runs"),
        ("run/task-3", None, None, "is a subdirectory of a run"),
        ("run/task-3/adapter", None, None, "has no results.json of a run"),
        ("run", "results.json", None, "its run is unfinished"),
        ("run", "results.json", "{", "is corrupt"),
        ("run", "results.json", '{"format_version": 99}', "Upgrade rf-prompt-peft"),
        ("run", "results.json", '{"format_version": 1, "eers": []}', "is from `rf-prompt learn`"),
        ("run", "task-3/scores.csv", None, "scores.csv is missing"),
        ("run", "task-3/scores.csv", "label,score\n0,1\n1,0\n", "does not match the clips of this run"),
        ("run", "task-3/adapter/adapter_model.safetensors", "truncated", "adapter_model.safetensors"),
    ],
)
def test_invalid_run_directory_gives_one_line_error(
    create_run, tmp_path, capsys, run_path, file_name, content, expected_message
):
    directory, _ = create_run()
    if content:
        (directory / file_name).write_text(content)
    elif file_name:
        (directory / file_name).unlink()
    assert run_report_command(tmp_path / run_path) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_message in message and str(tmp_path / run_path) in message
    assert not list(tmp_path.rglob("*.html"))
