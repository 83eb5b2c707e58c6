"""Learning from every speech window of a recording."""

import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soundfile
import speech
import tiny
from run_files import read_results, read_task_statistics, sum_weights

from rf_prompt_cli import main
from rf_prompt_peft.audio import SAMPLE_RATE, WINDOW_SAMPLES
from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.features import examples
from rf_prompt_peft.training.recordings import RecordingIndex, expand_to_windows, index_recordings
from rf_prompt_peft.training.splitting import split_train_dev

pytestmark = pytest.mark.usefixtures("no_report")

WINDOW_SECONDS = WINDOW_SAMPLES / SAMPLE_RATE


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def long_recordings(tmp_path_factory):
    """Three recordings per class, each with five windows of speech and then silence. All have the same intro."""
    directory = tmp_path_factory.mktemp("long")
    intro, silence = speech.create_speech(5, seed=0), np.zeros(5 * SAMPLE_RATE)
    for label, class_name in enumerate(("real", "fake")):
        (directory / class_name).mkdir()
        for index in range(3):
            body = speech.create_labeled_speech(label, (1, label, index), seconds=4.7 * WINDOW_SECONDS - 5)
            soundfile.write(directory / class_name / f"{index}.wav", np.r_[intro, body, silence], SAMPLE_RATE)
    return directory


@pytest.fixture
def learn(long_recordings, tiny_backbone):
    def run_learn(*options, output_dir="out"):
        recordings = (f"--{name}={long_recordings / name}" for name in ("real", "fake"))
        start = "--model_name_or_path", tiny_backbone
        return main(tiny.build_learn_command("new", output_dir, *recordings, *start, *options))

    return run_learn


def test_all_windows_are_learned_and_usage_is_reported(learn, capsys):
    assert learn() == 0
    tasks, usage = read_task_statistics("out"), read_results("out")["audio"]
    assert (sum_weights(tasks), sum_weights(tasks, "dev")) == ([10, 10], [5, 5])
    assert tasks[0].dev_recording_counts == {0: 1, 1: 1} and usage["real"].keys() == usage["fake"].keys()
    assert usage["fake"]["speech_seconds"] == pytest.approx(3 * 4.7 * WINDOW_SECONDS, rel=0.05)
    assert "in 72 s of audio, as 15 windows of 3 recordings; 1 held out" in capsys.readouterr().out


def test_dev_split_has_whole_recordings(long_recordings):
    paths = {label: find_audio_files(long_recordings / name) for label, name in enumerate(("real", "fake"))}
    task, _ = split_train_dev("new", paths, index_recordings(paths[0] + paths[1], progress=False), seed=0)
    train, dev = (Counter(example.path for example in split) for split in (task.train, task.dev))
    assert not train.keys() & dev.keys() and train + dev == dict.fromkeys(paths[0] + paths[1], 5)


@pytest.mark.parametrize("window_counts", [[1000, *[1] * 20], [1000, 10], [1000, 8, 9, 10]])
def test_one_recording_has_at_most_half_of_its_classs_weight(window_counts):
    indices = {str(name): RecordingIndex(("digest",) * count) for name, count in enumerate(window_counts)}
    totals = Counter()
    for example in expand_to_windows([examples.Clip(name, name, 0) for name in indices], indices):
        totals[example.path] += example.weight
    longest, *others = totals.values()
    assert max(others) - 1e-6 <= longest <= sum(others) + 1e-6


@pytest.mark.parametrize("method", ["memory", "sequential"])
def test_each_recording_is_decoded_once_for_its_features(learn, monkeypatch, method):
    paths, create_iterator = [], examples.WindowIterator
    monkeypatch.setattr(examples, "WindowIterator", lambda audio: paths.append(audio.name) or create_iterator(audio))
    assert learn("--method", method, "--augmentation_copies", 1, "--augmentations", "noise") == 0
    assert list(Counter(paths).values()) == [1] * 6


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_duration(learn):
    recordings, peaks = tiny.write_recordings("."), []
    assert learn(*recordings, output_dir="warm-up") == 0
    for seconds in (60, 900):
        speech.write_speech_clip("fake/long.wav", 1, seed=0, seconds=seconds)
        tracemalloc.start()
        try:
            assert learn(*recordings, output_dir=seconds) == 0
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    # The longer recording has 58 MB of samples.
    assert read_results("900")["audio"]["fake"]["windows"] > 200 and peaks[1] < peaks[0] + 5e6


def test_train_uses_all_windows_only_on_request(tiny_backbone, capsys):
    for seed, split in enumerate(("train", "dev", "eval")):
        tiny.write_recordings(f"data/{split}", seed, count=3 if split == "train" else 2, seconds=2.7 * WINDOW_SECONDS)
    tiny.write_clip("data/train/real/noise.wav", 0, seed=0)

    def train(output_dir, *options):
        return main(tiny.build_train_command("data", tiny_backbone, output_dir, "--method", "memory", *options))

    assert train("first") == train("all", "--all_windows") == 0
    assert [sum_weights(read_task_statistics(f"{name}/adapter")) for name in ("first", "all")] == [[4, 3], [10, 9]]
    assert len(Path("all/scores.csv").read_text().splitlines()) == 1 + 4

    samples, rate = soundfile.read("data/train/fake/0.wav", dtype="int16")
    soundfile.write("data/train/fake/0.wav", samples[: 2 * WINDOW_SAMPLES], rate)
    assert (train("first"), train("all", "--all_windows")) == (0, 1)
    assert "speech_digest was" in capsys.readouterr().err
