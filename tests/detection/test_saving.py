"""`Detector.save_pretrained`, and the `info` command."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from formats import make
from peft import AutoPeftModel
from speech import create_speech

from rf_prompt_cli import main
from rf_prompt_peft import Detector
from rf_prompt_peft.detection.pipeline import DetectionPipeline
from rf_prompt_peft.errors import InvalidArgumentError, OutputError

CLIPS = [(create_speech(1, seed), 16_000) for seed in range(4)]


@pytest.fixture
def memory_path(tmp_path, monkeypatch):
    """The relative path of a detector in format 1 that has a history and a method state."""
    monkeypatch.chdir(tmp_path)
    for name in ("backbone", "learned"):
        make.copy_directory(make.HERE / "v1" / name, tmp_path / name, make.ROOT, tmp_path.as_posix())
    return Path("learned")


def read_files(directory):
    """Return the content of the weights, the history and the method state."""
    paths = [*directory.glob("*.safetensors"), *directory.glob("history.json")]
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_saved_detector_has_threshold_and_same_files(run, tmp_path, precision):
    fitted = Detector.from_pretrained(run / "adapter", precision=precision).with_false_alarm_rate(0.5, CLIPS)
    fitted.save_pretrained(tmp_path / "new" / "copy")
    copy = Detector.from_pretrained(tmp_path / "new" / "copy", precision=precision)
    assert copy.threshold == fitted.threshold != 0 and copy.score(CLIPS) == fitted.score(CLIPS)
    assert read_files(tmp_path / "new" / "copy") == read_files(run / "adapter")


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("name", ["learned", "copy"], ids=["in place", "new directory"])
def test_earlier_format_is_saved_with_method_state(memory_path, tmp_path, monkeypatch, name, has_history):
    if not has_history:
        (memory_path / "history.json").unlink()
    detector, expected_files = Detector.from_pretrained(memory_path), read_files(memory_path)
    monkeypatch.chdir("backbone")
    for threshold in (1.5, -2.5):
        detector.threshold = threshold
        detector.save_pretrained(tmp_path / name)
    copy = Detector.from_pretrained(tmp_path / name)
    assert copy.threshold == -2.5 and copy.score(CLIPS) == detector.score(CLIPS)
    assert read_files(tmp_path / name) == expected_files and "method.safetensors" in expected_files


def test_saving_keeps_private_permissions(memory_path):
    (memory_path / "method.safetensors").chmod(0o600)
    Path("private").mkdir(0o700)
    Detector.from_pretrained(memory_path).save_pretrained("private")
    assert [Path(name).stat().st_mode & 0o777 for name in ("private", "private/method.safetensors")] == [0o700, 0o600]


def test_other_files_are_not_overwritten(detector, memory_path):
    for directory in (memory_path, Path("backbone")):
        expected = {path: path.read_bytes() for path in directory.iterdir()}
        with pytest.raises(OutputError, match="holds other files"):
            detector.save_pretrained(directory)
        assert {path: path.read_bytes() for path in directory.iterdir()} == expected
    assert sorted(path.name for path in Path().iterdir()) == ["backbone", "learned"]


@pytest.mark.parametrize("change", ["modified model", "deleted source"])
def test_state_of_other_weights_is_not_saved(memory_path, caplog, change):
    detector = Detector.from_pretrained(memory_path)
    if change == "deleted source":
        shutil.rmtree(memory_path)
    else:
        with torch.no_grad():
            detector.model.layer.memory.bias += 1
    detector.save_pretrained("copy")
    assert list(read_files(Path("copy"))) == ["adapter_model.safetensors"] and "are not saved" in caplog.text
    assert Detector.from_pretrained("copy").score(CLIPS) == detector.score(CLIPS)


def test_infinite_threshold_is_rejected(detector, tmp_path):
    with pytest.raises(InvalidArgumentError, match="`threshold` is inf"):
        Detector(detector.scorer, float("inf")).save_pretrained(tmp_path)


@pytest.mark.parametrize(("threshold", "verdict"), [(100, "fake"), (-100, "real")])
def test_pipeline_uses_saved_threshold(detector, tmp_path, threshold, verdict):
    Detector(detector.scorer, threshold).save_pretrained(tmp_path)
    classify = DetectionPipeline(AutoPeftModel.from_pretrained(tmp_path))
    assert classify(CLIPS[0][0], sampling_rate=16_000)[0]["label"] == verdict


def test_info_describes_detector(run, tiny_backbone, tmp_path, capsys):
    detector = Detector.from_pretrained(run / "adapter")
    detector.threshold = 1.5
    detector.save_pretrained(tmp_path)
    capsys.readouterr()
    assert main(["info", str(tmp_path), "--json"]) == 0
    expected = {"backbone": str(tiny_backbone), "revision": None, "method": "rf_prompt", "tasks": ["t1", "t2"]}
    info = json.loads(capsys.readouterr().out)
    assert {name: info[name] for name in expected} == expected and info["threshold"] == 1.5


def test_info_shows_stored_format_and_escapes_names(memory_path, capsys):
    history = json.loads((memory_path / "history.json").read_bytes())
    history["tasks"][0]["name"] = "a\x1b[2J\nb"
    (memory_path / "history.json").write_text(json.dumps(history))
    shutil.rmtree("backbone")
    assert main(["info", str(memory_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "format version 1" in lines and any(line.startswith(r"tasks a\x1b[2J\nb") for line in lines)


def test_info_rejects_directory_without_detector(tmp_path, capsys):
    assert main(["info", str(tmp_path)]) == 1 and "has no adapter_config.json" in capsys.readouterr().err
