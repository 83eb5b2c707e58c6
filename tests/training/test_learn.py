import runpy
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import speech
import tiny
from datasets import Audio, Dataset
from peft import get_peft_model
from run_files import read_files, read_results, read_task_statistics
from safetensors.torch import load_file

from rf_prompt_cli import main
from rf_prompt_peft import Detector, RFPromptConfig
from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.backbone.loading import load_backbone
from rf_prompt_peft.checkpoint import DetectorCheckpoint
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.features import store
from rf_prompt_peft.methods import RFPrompt
from rf_prompt_peft.metrics import equal_error_rate
from rf_prompt_peft.training import ContinualArguments, TeachArguments, teach
from rf_prompt_peft.training.recordings import index_recordings
from rf_prompt_peft.training.splitting import split_train_dev
from rf_prompt_peft.utils import atomic_io

pytestmark = pytest.mark.usefixtures("no_report")

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def recordings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RF_PROMPT_CACHE", str(tmp_path / "cache"))
    tiny.write_recordings(".")


@pytest.fixture(scope="module")
def memory(full_frame_rate_backbone, tmp_path_factory):
    """A memory that has learned other recordings of the same generator."""
    directory = tmp_path_factory.mktemp("memory")
    options = *tiny.write_recordings(directory, seed=1, count=20), "--model_name_or_path", full_frame_rate_backbone
    assert main(tiny.build_learn_command("old", directory / "out", *options)) == 0
    return directory / "out"


def run_learn(*arguments, output_dir="out", classes=("real", "fake")):
    options = *(f"--{name}={name}" for name in classes), "--num_train_epochs", 2
    return main(tiny.build_learn_command("new", output_dir, *options, *arguments))


def create_task(seed=0):
    paths = {0: find_audio_files("real"), 1: find_audio_files("fake")}
    return split_train_dev("new", paths, index_recordings(paths[0] + paths[1], progress=False), seed)[0]


def test_learn_adds_task_and_reports_eers(finished_run, tiny_dataset, capsys):
    detector = Detector.from_pretrained(finished_run / "adapter", precision="float32")
    original = read_files(finished_run)
    assert run_learn("--num_layers", 3, finished_run / "adapter", "--check", tiny_dataset) == 0
    assert read_files(finished_run) == original and not Path("cache").exists() and not Path("out/checkpoints").exists()

    rows, learned = (
        read_results("out")["eers"],
        Detector.from_pretrained("out", precision="float32"),
    )
    dev = create_task(seed=2026).dev
    for when, model in (("before", detector), ("after", learned)):
        scores = [result.score for result in model.score([clip.path for clip in dev])]
        assert rows[0][when] == pytest.approx(100 * equal_error_rate(scores, [clip.label for clip in dev]))
    assert [row["before"] for row in rows[1:]] == read_results(finished_run)["eer_matrix"][-1]
    cells = ("{:.1f} ({:.1f} to {:.1f})".format(rows[1][s], *rows[1][f"{s}_interval"]) for s in ("before", "after"))
    assert f"t1 (5 eval recordings) EER {' '.join(cells)}" in " ".join(capsys.readouterr().out.split())

    history = DetectorCheckpoint(Path("out")).read_history()
    assert [task.name for task in history.tasks] == ["t1", "t2", "new"]
    assert history.tasks[-1].eers == [rows[1]["after"], rows[2]["after"], None]
    old, new = (
        load_file(Path(directory, "adapter_model.safetensors")) for directory in (finished_run / "adapter", "out")
    )
    assert [old[key].equal(new[key]) for key in old if ".experts." in key] == [True, True]
    assert len(learned.model.bank.experts) == 3

    finished = read_files("out")
    assert run_learn(finished_run / "adapter", "--check", tiny_dataset) == 0 and read_files("out") == finished
    assert run_learn(finished_run / "adapter", "--seed", 1) == 1 and read_files("out") == finished


@pytest.mark.parametrize(("method_options", "method"), [([], "memory"), (["--method", "rf_prompt"], "rf_prompt")])
def test_new_detector_equals_first_task_of_train(tiny_backbone, method_options, method):
    options = "--model_name_or_path", tiny_backbone, "--learning_rate", 1e-3, "--per_device_train_batch_size", 4
    assert run_learn(*options, *method_options) == 0
    task = create_task(seed=2026)
    Path("dataset/new").mkdir(parents=True)
    for label in (0, 1):
        tiny.write_clip(f"dataset/new/{label}.wav", label, seed=label)
    Path("dataset/new/eval.csv").write_text("utt_id,audio_path,label\na,0.wav,0\nb,1.wav,1\n")
    for name in ("train", "dev"):
        rows = [f"{clip.utt_id},../../{clip.path},{clip.label},{clip.dataset}\n" for clip in getattr(task, name)]
        Path(f"dataset/new/{name}.csv").write_text("".join(["utt_id,audio_path,label,dataset\n", *rows]))
    assert main(tiny.build_train_command("dataset", tiny_backbone, "run", "--method", method, "--all_windows")) == 0
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert Path("out", name).read_bytes() == Path("run/adapter", name).read_bytes()


@pytest.mark.parametrize(("prompts", "method"), [("rf_prompt", "rf_prompt"), ("none", "sequential")])
def test_adapter_without_history_gets_numbered_tasks(tiny_backbone, prompts, method):
    DetectorCheckpoint(Path("bare")).save(
        get_peft_model(load_backbone(str(tiny_backbone)), RFPromptConfig(prompts=prompts))
    )
    assert run_learn("bare") == 0
    history = DetectorCheckpoint(Path("out")).read_history()
    assert history.method == method and [task.name for task in history.tasks] == ["task 1", "new"]


def test_moved_backbone_is_recorded(finished_run, tiny_backbone):
    shutil.copytree(tiny_backbone, "moved")
    assert run_learn(finished_run / "adapter", "--model_name_or_path", "moved") == 0
    assert RFPromptConfig.from_pretrained("out").base_model_name_or_path == str(Path("moved").resolve())


def test_interrupted_learn_deletes_features_and_resumes(finished_run, monkeypatch):
    assert run_learn(finished_run / "adapter", output_dir="uninterrupted") == 0
    steps = []

    def interrupt_second_step(self, model):
        steps.append(list(Path("out").rglob("*.rf-features")))
        if len(steps) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(RFPrompt, "after_step", interrupt_second_step)
    assert run_learn(finished_run / "adapter") == 130 and steps[-1] and not list(Path("out").rglob("*.rf-features"))
    assert run_learn(finished_run / "adapter") == 0 and len(steps) == 3
    for name in ("adapter_model.safetensors", "adapter_config.json", "history.json"):
        assert Path("out", name).read_bytes() == Path("uninterrupted", name).read_bytes()


def test_adapter_config_is_moved_last(tiny_backbone, monkeypatch):
    options = "--model_name_or_path", tiny_backbone, "--num_layers", 1
    assert run_learn(*options, output_dir="uninterrupted") == 0
    move, visible = atomic_io.move_durably, []

    def move_and_interrupt(source, target):
        move(source, target)
        if target.name not in ("run.json", "results.json"):
            visible.append({path.name for path in Path("out").iterdir()})
        if target.name == "adapter_config.json" and len(visible) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(atomic_io, "move_durably", move_and_interrupt)
    assert (run_learn(*options), run_learn(*options)) == (130, 0)
    assert ["adapter_config.json" in names for names in visible] == [False, False, False, True] * 2
    assert read_files("out") == read_files("uninterrupted")


def test_all_invalid_audio_is_listed_before_learning(finished_run, capsys):
    for path in (bad_paths := ["real/1.wav", "fake/0.wav", "fake/3.wav"]):
        Path(path).write_text("not audio")
    assert run_learn(finished_run / "adapter") == 1
    error = capsys.readouterr().err
    assert "3 of 24 audio files" in error and all(path in error for path in bad_paths) and not Path("out").exists()


def test_duplicates_share_a_split_and_classes_are_balanced():
    for index in range(12):
        samples, rate = soundfile.read(f"fake/{index}.wav")
        shutil.copy(f"fake/{index}.wav", f"fake/{index}-copy.wav")
        soundfile.write(f"fake/{index}-quiet.flac", 0.3 * soxr.resample(samples, rate, 48_000), 48_000)
    soundfile.write("fake/silent.wav", np.zeros(16_000), 16_000)
    tiny.write_clip("fake/noise.wav", 0, seed=0)
    tasks = [create_task(seed) for seed in range(3)]
    for task in tasks:
        train, dev = (
            {Path(clip.path).stem.split("-")[0] for clip in clips if clip.label} for clips in (task.train, task.dev)
        )
        assert len(dev) == 2 and train == set(map(str, range(12))) - dev
        assert len(set(Counter(clip.label for clip in task.train).values())) == 1
    assert len({tuple(task.dev) for task in tasks}) > 1


def test_short_clip_does_not_replace_long_recordings_in_dev():
    shutil.rmtree("fake")
    Path("fake").mkdir()
    for index, seconds in enumerate((1, 20, 20, 20)):
        speech.write_speech_clip(f"fake/{index}.wav", 1, index, seconds=seconds)
    assert len({clip.path for clip in create_task().dev if clip.label}) == 2


def write_quieter_copy(source, target):
    soundfile.write(target, 0.3 * soundfile.read(source)[0], 16_000)


@pytest.mark.parametrize(
    ("corrupt_input", "options", "message"),
    [
        (lambda: None, ["--output_dir", "start"], "would modify start"),
        (lambda: shutil.copytree("start", "out"), [], "would overwrite"),
        (lambda: None, ["--name", "t1"], "has learned a task named"),
        (lambda: None, ["--method", "sequential"], "Omit --method"),
        (lambda: None, ["--num_fake_tokens", 2], "Omit --num_fake_tokens"),
        (lambda: None, ["--fake", "absent"], "absent"),
        (lambda: shutil.copy("real/0.wav", "fake/x.wav"), [], "real/0.wav and fake/x.wav"),
        (lambda: write_quieter_copy("real/0.wav", "fake/x.wav"), [], "real/0.wav and fake/x.wav"),
        (lambda: Path("fake/x.wav").write_text("text"), [], "fake/x.wav"),
        (lambda: [shutil.copy("fake/0.wav", f"fake/{n}.wav") for n in range(1, 12)], [], "There are 1 with 1."),
        (lambda: [Path(f"real/{n}.wav").unlink() for n in range(2, 12)], [], "There are 2 with 2."),
        (lambda: speech.write_speech_clip("long.wav", 1, 0, seconds=60), ["--fake", "long.wav"], "There are 1 with"),
        (lambda: None, ["--real", ""], "The method 'rf_prompt' needs both --real and --fake"),
        (lambda: None, ["--real", "", "--fake", ""], "--real, --fake or both"),
        (lambda: Path("start/history.json").write_text("{"), [], "history.json is corrupt"),
        (lambda: Path("start/history.json").write_text('{"format_version": 99}'), [], "Upgrade"),
        (lambda: None, ["--push_to_hub", "--hub_model_id", "a/b/c"], "a/b/c"),
    ],
)
def test_rejected_command_changes_no_file(finished_run, capsys, corrupt_input, options, message):
    shutil.copytree(finished_run / "adapter", "start")
    corrupt_input()
    before = read_files(".")
    assert run_learn("start", *options) == 1 and message in capsys.readouterr().err and read_files(".") == before


@pytest.mark.parametrize("source", ["command line", "config file"])
def test_explicit_default_that_contradicts_detector_is_rejected(tiny_backbone, capsys, source):
    model = get_peft_model(load_backbone(str(tiny_backbone)), RFPromptConfig(num_fake_tokens=2))
    DetectorCheckpoint(Path("start")).save(model)
    Path("options.yaml").write_text(f"num_fake_tokens: {RFPromptConfig.num_fake_tokens}")
    options = "--num_fake_tokens", RFPromptConfig.num_fake_tokens
    assert run_learn("start", *options if source == "command line" else ("--config", "options.yaml")) == 1
    assert "start has num_fake_tokens 2, not 5" in capsys.readouterr().err


def test_new_detector_needs_both_classes(tiny_backbone, capsys):
    assert run_learn("--model_name_or_path", tiny_backbone, classes=["fake"]) == 1
    assert "A new detector needs both" in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize(
    ("label", "class_name", "metric", "title"),
    [(0, "real", "false_alarms", "real called fake"), (1, "fake", "misses", "fake called real")],
)
def test_memory_corrects_its_errors_from_one_class(memory, capsys, label, class_name, metric, title):
    """The new audio resembles the other class, and is recognizable by a tone of another pitch."""
    tone = 0.1 * np.sin(2 * np.pi * 3000 * np.arange(16_000) / 16_000)
    for index in range(40):
        samples = speech.create_labeled_speech(1 - label, (2, index), pitch=4000)
        soundfile.write(f"{class_name}/{index}.wav", samples + tone, 16_000)
    assert run_learn(memory, classes=[class_name]) == 0
    results = read_results("out")
    (row,) = results["eers"]
    assert (
        row[metric]["before"] > row[metric]["after"]
        and row["after"] is None
        and list(results["audio"]) == [class_name]
    )
    paths = sorted(map(str, Path(class_name).iterdir()))
    before, after = (
        np.array([result.score for result in Detector.from_pretrained(name, precision="float32").score(paths)])
        for name in (memory, "out")
    )
    assert np.mean((before > 0) == label) > 0.5 and np.mean((after > 0) == label) < 0.25
    low, high = row[metric]["after_interval"]
    # The Clopper-Pearson interval of 8 recordings is at least this wide.
    assert low <= row[metric]["after"] <= high and high - low > 36
    output = capsys.readouterr().out
    assert title in output and f"({low:.1f} to {high:.1f})" in output and "EER" not in output
    assert list(read_task_statistics("out")[-1].train) == [label]


def test_swapped_labels_write_nothing_unless_allowed(memory, capsys):
    swapped = "--real", "fake", "--fake", "real"
    assert run_learn(memory, *swapped, "--no_allow_contradiction") == 1 and not Path("out").exists()
    assert "--real and --fake are swapped. If not, set --allow_contradiction" in capsys.readouterr().err
    assert run_learn(memory, *swapped, "--allow_contradiction") == 0
    assert read_results("out")["eers"][0]["before"] == 100


def test_interval_of_few_recordings_is_wide_and_fitted_threshold_is_reset(memory, capsys):
    detector = Detector.from_pretrained(memory)
    detector.threshold = 1000.0
    detector.save_pretrained("fitted")
    assert run_learn("fitted") == 0
    (row,) = read_results("out")["eers"]
    assert row["after"] == row["after_interval"][0] == 0 and row["after_interval"][1] > 30
    assert (row["false_alarms"]["before"], row["false_alarms"]["after"]) == (100, 0)
    assert "threshold 1000.000 is reset" in capsys.readouterr().err
    assert (Detector.from_pretrained("fitted").threshold, Detector.from_pretrained("out").threshold) == (1000, 0)


@pytest.mark.parametrize("layout", ["task directories", "audiofolder"])
def test_check_needs_only_eval_audio(memory, tiny_dataset, layout):
    if layout == "audiofolder":
        tiny.write_recordings("old/test", seed=3, count=5)
    else:
        shutil.copytree(tiny_dataset, "old", ignore=shutil.ignore_patterns("train-*", "dev-*"))
    assert run_learn(memory, "--check", "old") == 0
    rows = [(row["task"], row["clips"]) for row in read_results("out")["eers"][1:]]
    assert rows == ([("old", 10)] if layout == "audiofolder" else [("t1", 5), ("t2", 5)])


def test_check_skips_learned_clips(memory):
    tiny.write_recordings("old/test", seed=3, count=5)
    shutil.copy("fake/0.wav", "old/test/fake/learned.wav")
    assert run_learn(memory, "--check", "old") == 0
    assert read_results("out")["eers"][1]["clips"] == 10


def test_long_recording_without_cache_is_rejected(finished_run, capsys, monkeypatch):
    monkeypatch.setattr(store, "_MAX_UNCACHED_WINDOWS", 2)
    tiny.write_recordings(".", count=3, seconds=13)
    assert run_learn(finished_run / "adapter", "--cache_max_gb", 0) == 1
    assert "needs its features in the cache" in capsys.readouterr().err


def test_memory_rejects_task_of_two_training_clips_per_class(tiny_backbone, capsys):
    dataset = tiny.write_dataset(Path("dataset"), tasks=1, sizes=(4, 4, 4))
    assert main(tiny.build_train_command(dataset, tiny_backbone, "run", "--method", "memory")) == 1
    assert "has 2 different real training clips" in capsys.readouterr().err and not Path("run").exists()


def test_teach_takes_paths_and_audio_columns_and_removes_written_audio(memory, monkeypatch):
    assert run_learn(memory, output_dir="expected") == 0
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").resolve()))
    items = [{"bytes": path.read_bytes(), "path": None} for path in Path("fake").iterdir()]
    column = Dataset.from_dict({"audio": items}).cast_column("audio", Audio())["audio"]
    real, args = list(Path("real").iterdir()), ContinualArguments("out", precision="float32", use_cpu=True)
    with pytest.raises(DatasetError, match="at least 2 different real"):
        teach(TeachArguments([], column, "new", str(memory)), args)
    teach(TeachArguments(real, column, "new", str(memory), augmentation_copies=0), args)
    assert not read_files("temporary")
    for name in ("adapter_model.safetensors", "method.safetensors"):
        assert Path("out", name).read_bytes() == Path("expected", name).read_bytes()


def test_learn_and_score_examples_run(memory, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(memory), "real", "fake", "new", "out"])
    runpy.run_path(str(EXAMPLES / "learn.py"))
    monkeypatch.setattr(sys, "argv", ["", "out", "fake", "absent.wav"])
    runpy.run_path(str(EXAMPLES / "score.py"))
    stdout = capsys.readouterr().out
    assert "EER on new" in stdout and stdout.count("probability of fake") == 12 and "No verdict: absent.wav" in stdout
