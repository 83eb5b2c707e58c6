"""When `pretrained` is the detector. A tiny one substitutes for it."""

import json
import shutil

import pytest
from speech import write_speech_clip

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import InvalidArgumentError


@pytest.fixture(autouse=True)
def _substitute_pretrained(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rf_prompt_peft.checkpoint.detector_checkpoint.PRETRAINED_DIRECTORY", run / "adapter")
    (tmp_path / "clips").mkdir()
    for seed, name in enumerate(("a.wav", "clips/b.wav")):
        write_speech_clip(name, 0, seed)


@pytest.mark.parametrize(
    ("arguments", "expected_paths"),
    [
        ("a.wav --json", ["a.wav"]),
        ("clips --json", ["clips/b.wav"]),
        ("a.wav --json clips", ["a.wav", "clips/b.wav"]),
        ("pretrained --json clips a.wav", ["clips/b.wav", "a.wav"]),
    ],
)
def test_score_uses_pretrained_detector(arguments, expected_paths, capsys):
    assert main(["score", *arguments.split()]) == 0
    results, expected = json.loads(capsys.readouterr().out), Detector.from_pretrained().score(expected_paths)
    assert [result["path"] for result in results] == expected_paths
    assert [result["score"] for result in results] == pytest.approx([result.score for result in expected], abs=1e-4)


@pytest.mark.parametrize("detector", ["./pretraind", "clips"])
def test_mistyped_detector_is_an_error(detector, capsys):
    assert main(["score", detector, "a.wav"]) == 1
    output, error = capsys.readouterr()
    assert not output and detector in error


@pytest.mark.parametrize(
    "arguments", ["missing.wav", "pretrained", "adapter", "adapter/adapter_model.safetensors a.wav"]
)
def test_score_without_recording_or_with_model_file_is_a_usage_error(arguments, run, capsys):
    shutil.copytree(run / "adapter", "adapter")
    with pytest.raises(SystemExit, match="2"):
        main(["score", *arguments.split()])
    assert f"error: {arguments.split()[0]} is " in capsys.readouterr().err


def test_local_adapter_named_pretrained_is_used_only_when_named(run, tmp_path):
    (tmp_path / "pretrained").mkdir()
    assert DetectorCheckpoint.resolve("pretrained").directory == run / "adapter"
    shutil.copytree(run / "adapter", "pretrained", dirs_exist_ok=True)
    assert DetectorCheckpoint.resolve("pretrained").directory.resolve() == tmp_path / "pretrained"
    assert DetectorCheckpoint.resolve(None).directory == run / "adapter"


def test_pretrained_detector_has_no_revisions():
    with pytest.raises(InvalidArgumentError, match="has no revisions"):
        Detector.from_pretrained(revision="task-1")
