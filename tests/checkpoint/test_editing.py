"""`rf-prompt unlearn` and `rf-prompt merge`. A detector is named after its tasks, in the order of learning."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from peft import get_peft_model
from run_files import read_files, read_task_statistics
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.checkpoint import DetectorCheckpoint

WEIGHTS, STATE = "adapter_model.safetensors", "method.safetensors"
# The task r has only real recordings.
PITCHES = {"a": 3000, "b": 5000, "c": 1500, "r": 0}


@pytest.fixture(scope="module")
def learn(low_frame_rate_backbone, tmp_path_factory):
    """A function that learns one task's audio, starting from a detector or else from the backbone."""
    directory = tmp_path_factory.mktemp("audio")

    def learn_task(task, output_dir, *options, detector=None, name=None):
        recordings = tiny.write_recordings(directory / task, seed=ord(task), pitch=PITCHES[task])
        options = *(recordings[:2] if task == "r" else recordings), *options
        start = [detector] if detector else ["--model_name_or_path", low_frame_rate_backbone]
        assert main(tiny.build_learn_command(name or f"task-{task}", output_dir, *start, *options)) == 0
        return output_dir

    return learn_task


@pytest.fixture(scope="module")
def get_detector(learn, tmp_path_factory):
    directory = tmp_path_factory.mktemp("detectors")

    def get_or_learn_detector(tasks):
        if not (directory / tasks).exists():
            detector = get_or_learn_detector(tasks[:-1]) if tasks[:-1] else None
            learn(tasks[-1], directory / tasks, "--augmentations=noise", "--augmentation_copies=1", detector=detector)
        return directory / tasks

    return get_or_learn_detector


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments, output_dir="out"):
    return main([*map(str, arguments), "--output_dir", str(output_dir)])


def assert_same_detector(actual, expected):
    assert Path(actual, WEIGHTS).read_bytes() == Path(expected, WEIGHTS).read_bytes()
    configs = [json.loads(Path(directory, "adapter_config.json").read_text()) for directory in (actual, expected)]
    assert configs[0] == configs[1]


def read_task_names(directory):
    return [task.name for task in DetectorCheckpoint(Path(directory)).read_history().tasks]


@pytest.mark.parametrize(
    ("tasks", "removed", "remaining"), [("abc", "a", "bc"), ("abc", "b", "ac"), ("abc", "c", "ab"), ("ar", "r", "a")]
)
def test_unlearn_equals_never_learning(get_detector, tasks, removed, remaining):
    original = read_files(get_detector(tasks))
    assert run_command("unlearn", get_detector(tasks), "--name", f"task-{removed}") == 0
    assert_same_detector("out", get_detector(remaining))
    assert Path("out", STATE).read_bytes() == (get_detector(remaining) / STATE).read_bytes()
    assert read_task_names("out") == read_task_names(get_detector(remaining))
    assert read_files(get_detector(tasks)) == original


def test_no_file_keeps_name_or_weights_of_removed_task(get_detector):
    original = get_detector("abc")
    assert run_command("unlearn", original, "--name", "task-b") == 0
    tensors = [tensor for key, tensor in load_file(original / STATE).items() if key.startswith("1.")]
    tensors += load_file(original / WEIGHTS).values()
    traces = [b"task-b", *(tensor.numpy().tobytes()[:64] for tensor in tensors if tensor.numel() > 32)]
    before, after = (b"".join(read_files(directory).values()) for directory in (original, "."))
    assert len(traces) > 10 and all(trace in before and trace not in after for trace in traces)
    assert Detector.from_pretrained("out").scorer.generator_names == ["task-a", "task-c"]


@pytest.mark.parametrize("detectors", [("a", "bc"), ("bc", "a"), ("ab", "ac"), ("bc", "ab", "ac")], ids="+".join)
def test_merge_in_any_order_equals_learning_each_task_once(get_detector, detectors):
    assert run_command("merge", *map(get_detector, detectors)) == 0
    assert_same_detector("out", get_detector("abc"))
    assert read_task_names("out") == [f"task-{task}" for task in dict.fromkeys("".join(detectors))]


def test_edited_detector_keeps_learning(get_detector, learn):
    assert run_command("unlearn", get_detector("abc"), "--name", "task-b") == 0
    learn("b", "relearned", "--augmentations=noise", "--augmentation_copies=1", detector="out")
    assert_same_detector("relearned", get_detector("abc"))


def test_merge_identifies_tasks_by_audio_and_keeps_all_of_one_detector(get_detector, learn):
    learn("a", "twice", detector=get_detector("a"), name="repeated")
    assert run_command("merge", "twice", get_detector("b")) == 0
    assert read_task_names("out") == ["task-a", "repeated", "task-b"]
    assert run_command("merge", get_detector("a"), "twice", output_dir="once") == 0
    assert [task.names for task in read_task_statistics("once")] == [["task-a"]]


@pytest.mark.parametrize("command", ["unlearn", "merge"])
def test_repeated_command_changes_nothing_and_other_files_are_kept(get_detector, capsys, command):
    arguments = command, get_detector("ab"), *(["--name=task-a"] if command == "unlearn" else [get_detector("ac")])

    def snapshot_files():
        return read_files("."), {path: path.stat().st_mtime_ns for path in Path("out").iterdir()}

    assert run_command(*arguments) == 0
    before = snapshot_files()
    assert run_command(*arguments) == 0 and snapshot_files() == before
    assert run_command("unlearn", "out", "--name=task-b" if command == "merge" else "--name=absent") == 1
    assert run_command("merge", get_detector("a"), get_detector("b")) == 1
    assert "holds other files" in capsys.readouterr().err and snapshot_files() == before


def test_fitted_threshold_is_reset(get_detector):
    detector = Detector.from_pretrained(get_detector("ab"))
    detector.threshold = 2.0
    detector.save_pretrained("fitted")
    assert run_command("unlearn", "fitted", "--name", "task-b") == 0
    assert_same_detector("out", get_detector("a"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--num_layers", 2], "last_layer is 3 and 2"),
        (["--memory_first_layer", 2], "first_layer is 1 and 2"),
        (["--model_name_or_path", "other"], "backbone_fingerprint is"),
        (["--name", "task-a"], "the name 'task-a' is used for different audio"),
    ],
)
def test_merge_names_the_difference(get_detector, learn, capsys, options, message):
    tiny.create_backbone(seed=1, **tiny.LOW_FRAME_RATE).save_pretrained("other")
    assert run_command("merge", get_detector("a"), learn("b", "incompatible", *options)) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("tasks", "name", "message"),
    [("ab", "typo", "'task-a', 'task-b'"), ("a", "task-a", "no real audio"), ("ar", "task-a", "no fake audio")],
)
def test_unlearn_rejects_unknown_or_indispensable_task(get_detector, capsys, tasks, name, message):
    assert run_command("unlearn", get_detector(tasks), "--name", name) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("prompts", "gradient descent"),
        ("prompts and memory", "gradient descent"),
        ("no state", f"lacks {STATE}"),
        ("stale state", "another detector or another task"),
    ],
)
def test_detector_without_separable_tasks_is_rejected(get_detector, low_frame_rate_backbone, capsys, defect, message):
    if "prompts" in defect:
        config = RFPromptConfig(memory="memory" in defect)
        DetectorCheckpoint(Path("invalid")).save(get_peft_model(load_backbone(str(low_frame_rate_backbone)), config))
    else:
        shutil.copytree(get_detector("ab"), "invalid", ignore=shutil.ignore_patterns(STATE))
    if defect == "stale state":
        shutil.copy(get_detector("ac") / STATE, "invalid")
    for arguments in (["unlearn", "invalid", "--name", "task-a"], ["merge", get_detector("a"), "invalid"]):
        assert run_command(*arguments) == 1
        assert message in capsys.readouterr().err and not Path("out").exists()
