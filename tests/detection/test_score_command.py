import contextlib
import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import soundfile
from detection.signals import ToneScorer
from speech import create_labeled_speech, create_speech, write_speech_clip

from rf_prompt_cli import main
from rf_prompt_peft import Detector


@pytest.fixture
def score(run, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clips" / "deeper").mkdir(parents=True)
    for seed, name in enumerate(("clips/a.wav", "clips/deeper/a.FLAC", "=1+1.wav")):
        write_speech_clip(tmp_path / name, seed % 2, seed)
    (tmp_path / "clips" / "notes.txt").write_text("not audio")
    (tmp_path / "clips" / "._a.wav").write_text("not audio")

    def score(*arguments):
        capsys.readouterr()
        return main(["score", str(run / "adapter"), "--precision", "float32", *arguments]), *capsys.readouterr()

    return score


def get_verdicts(table):
    return [line.split()[0] for line in table.splitlines()[1:]]


def test_table_csv_and_json_agree(score, detector, tmp_path):
    expected = detector.score(["clips", "=1+1.wav"])
    status, table, messages = score("clips", "=1+1.wav", "--output", "out/scores.csv", "--timeline", "pictures")
    assert status == 0 and "notes.txt" in messages and len(table.splitlines()) == 4
    assert table.splitlines()[1].split()[::2] == [expected[0].verdict, f"{expected[0].score:+.2f}", "clips/a.wav"]
    assert "higher is real" in table.splitlines()[0]
    saved = pd.read_csv("out/scores.csv", float_precision="round_trip")
    assert saved.path.tolist() == ["clips/a.wav", "clips/deeper/a.FLAC", "'=1+1.wav"]
    assert score("clips", "=1+1.wav", "--csv")[1] == (tmp_path / "out/scores.csv").read_text()
    rows = json.loads(score("clips", "=1+1.wav", "--json")[1])
    assert [row["score"] for row in rows] == saved.score.tolist() == [result.score for result in expected]
    assert [path.read_bytes()[1:4] for path in (tmp_path / "pictures").iterdir()] == [b"PNG"] * 3


def test_invalid_file_fails_command_but_others_are_scored(score):
    status, out, messages = score("absent.wav", "clips", "--csv")
    table = pd.read_csv(io.StringIO(out))
    assert status == 1 and table.verdict[0] == "unreadable" and table.score.isna().tolist() == [True, False, False]
    assert "absent.wav cannot be opened" in messages and "1 of 3 recordings got no verdict" in messages


def test_interruption_keeps_previous_file_and_partial_scores(score, detector, tmp_path, monkeypatch):
    assert score("clips", "absent.wav", "--output", "scores.json")[0] == 1
    previous = (tmp_path / "scores.json").read_text()
    assert len(json.loads(previous)) == 3 and not (tmp_path / "scores.json.partial").exists()
    (first,) = detector.score(["=1+1.wav"])

    def interrupt_stream(*_, **__):
        yield first
        raise KeyboardInterrupt

    monkeypatch.setattr(type(detector), "stream", interrupt_stream)
    assert score("=1+1.wav", "clips", "--output", "scores.json")[0] == 130
    assert (tmp_path / "scores.json").read_text() == previous
    assert [row["score"] for row in json.loads((tmp_path / "scores.json.partial").read_text())] == [first.score]


def test_control_characters_in_file_names_are_escaped(score, tmp_path):
    name = os.fsdecode(b"\x1b[2J\xff$a_{$\n.wav")
    (tmp_path / "=1+1.wav").rename(name)
    status, table, _ = score(name, "--output", "scores.csv", "--timeline", "pictures")
    assert status == 0 and "\x1b" not in table and len(table.splitlines()) == 2 and len(pd.read_csv("scores.csv")) == 1


def test_threshold_options(score):
    assert get_verdicts(score("clips", "--threshold", "100")[1]) == ["fake", "fake"]
    _, table, messages = score("clips", "--false_alarm_rate", "0.7", "--real", "clips")
    assert sorted(get_verdicts(table)) == ["fake", "real"]
    assert score("clips", next(word for word in messages.split() if word.startswith("--threshold=")))[1] == table


def test_saved_threshold_is_the_default(score, detector, capsys):
    Detector(detector.scorer, threshold=-100).save_pretrained("lenient")
    Detector(detector.scorer, threshold=100).save_pretrained("strict")
    for arguments, expected in (("lenient", "real"), ("strict", "fake"), ("strict --threshold=-100", "real")):
        assert main(["score", *arguments.split(), "clips"]) == 0
        assert get_verdicts(capsys.readouterr().out) == [expected] * 2


def test_output_is_kept_when_nothing_is_scored(score, tmp_path):
    output = tmp_path / "out" / "scores.csv"
    assert score("typo", "--output", str(output))[0] == 1 and pd.read_csv(output).verdict.tolist() == ["unreadable"]
    assert score("clips", "--output", str(output))[0] == 0
    previous = output.read_bytes()
    status, _, messages = score("typo", "--output", str(output))
    assert status == 1 and "typo cannot be opened" in messages and "scores.csv was not replaced" in messages
    assert output.read_bytes() == previous and list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize(
    ("is_terminal", "delay_seconds", "is_shown"), [(True, 0, True), (True, 3_600, False), (False, 0, False)]
)
def test_progress_bar_needs_terminal_and_long_work(score, monkeypatch, is_terminal, delay_seconds, is_shown):
    stream = io.StringIO()
    monkeypatch.setattr("rf_prompt_cli.commands.score._PROGRESS_DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    with contextlib.redirect_stderr(stream):
        status, table, _ = score("clips", "--false_alarm_rate", "0.7", "--real", "clips")
    assert status == 0 and len(table.splitlines()) == 3 and "\r" not in table
    assert [text in stream.getvalue() for text in ("Scoring", "0/2", "Fitting the threshold")] == [is_shown] * 3


class NamingScorer(ToneScorer):
    generator_names = ('=tts,"\x1b[2J\n\udcff',)


def test_channel_loss_and_generator_are_reported(score, tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "from_pretrained", lambda *_, **__: Detector(NamingScorer()))
    soundfile.write("call.flac", np.stack([create_speech(6, 0), create_labeled_speech(1, 1, 6)], axis=1), 16_000)
    content = bytearray((tmp_path / "call.flac").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 100] = bytes(100)
    (tmp_path / "call.flac").write_bytes(content)

    status, table, _ = score("call.flac", "clips/a.wav", "--output", "scores.csv")
    _, call_line, mono_line = table.splitlines()
    assert status == 0 and "\x1b" not in table and mono_line.endswith("clips/a.wav")
    assert all(text in call_line for text in ("channel 2", "closest generator: =tts", "s lost to corrupt packets"))
    name = '=tts,"\x1b[2J\n\\udcff'
    saved = pd.read_csv("scores.csv", dtype=str, keep_default_na=False)
    assert saved.channel.tolist() == ["2", ""] and saved.closest_generator.tolist() == [f"'{name}", ""]
    call, mono = json.loads(score("call.flac", "clips/a.wav", "--json")[1])
    assert (call["channel"], call["closest_generator"]) == (2, name) and 0 < call["lost_seconds"] < 2
    assert (mono["channel"], mono["closest_generator"], mono["lost_seconds"]) == (None, None, 0)
    assert saved.lost_seconds.astype(float).tolist() == pytest.approx([call["lost_seconds"], 0])


def test_successful_command_is_quiet_and_writes_no_cache(score, run, tmp_path):
    command = [sys.executable, "-c", "import sys, rf_prompt_cli; sys.exit(rf_prompt_cli.main())", "score"]
    environment = os.environ | {"RF_PROMPT_CACHE": str(tmp_path / "cache")}
    # peft 0.21 reads this deprecated attribute of transformers.
    environment["PYTHONWARNINGS"] = "ignore:`is_gradient_checkpointing`"
    process = subprocess.run(
        [*command, run / "adapter", "clips/a.wav"], env=environment, capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "") and "clips/a.wav" in process.stdout
    assert not (tmp_path / "cache").exists()
