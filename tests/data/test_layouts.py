import logging
import shutil
from dataclasses import replace
from pathlib import Path

import mock_corpora
import numpy as np
import pandas as pd
import pytest
import soundfile

from rf_prompt_peft.data import load_tasks, materialize_audio
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError, InvalidAudioError


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_splits(task):
    return task.train, task.dev, task.eval


def count_clips(task):
    return tuple(map(len, get_splits(task)))


def write_metadata(directory, speakers, order=slice(None), name="meta.csv"):
    rows = [f"{index}.wav,{speaker},{'spoof' if index % 2 else 'bona-fide'}" for index, speaker in enumerate(speakers)]
    create_files(directory, [f"{index}.wav" for index in range(len(rows))])
    (directory / name).write_text("\n".join(["file,speaker,label", *rows[order]]))


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    """A function that returns a `Dataset` in which label 0 is fake, and each clip's bytes name its class."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def create(prefix, count=10, **columns):
        names = ["spoof", "bonafide"]
        audio = [{"bytes": f"{names[i % 2]} {prefix}{i}".encode(), "path": f"{i}.flac"} for i in range(count)]
        dataset = datasets.Dataset.from_dict({"speech": audio, "label": [i % 2 for i in range(count)], **columns})
        return dataset.cast_column("label", datasets.ClassLabel(names=names)).cast_column("speech", datasets.Audio())

    return create


@pytest.mark.parametrize(
    ("template", "splits", "classes", "expected"),
    [
        ("{0}/{1}", ("training", "validation", "testing"), ("real", "fake"), (20, 20, 20)),
        ("wrapper/{1}/{0}/x", ("Train", "test_set"), ("Bona-fide", "SPOOF"), (16, 4, 20)),
        ("{1}", ("",), ("0_real", "fake_audio"), (12, 4, 4)),
    ],
)
def test_class_directories_label_their_audio(tmp_path, template, splits, classes, expected):
    directories = [template.format(split, name) for split in splits for name in classes]
    create_files(tmp_path / "calls", [f"{directory}/{index}.wav" for directory in directories for index in range(10)])
    (task,) = load_tasks(tmp_path / "calls")
    assert task.name == "calls" and count_clips(task) == expected
    assert all(classes[clip.label] in clip.utt_id for clips in get_splits(task) for clip in clips)
    assert load_tasks(tmp_path / "calls", splits=("eval",)) == [replace(task, train=[], dev=[])]


def test_unlabeled_audio_and_too_few_clips_are_rejected(tmp_path):
    create_files(tmp_path, ["real/1.wav", "real/2.wav", "fake/1.wav", "fake/2.wav"])
    with pytest.raises(DatasetError, match=r"no dev split, and the 1 real and 1 fake clips"):
        load_tasks(tmp_path)
    create_files(tmp_path, ["other/1.wav"])
    with pytest.raises(DatasetError, match=r"not in exactly one class \(1\): .*other"):
        load_tasks(tmp_path)


def test_splits_are_sampled_by_speaker_whatever_the_row_order(tmp_path, caplog):
    caplog.set_level(logging.INFO, "rf_prompt_peft")
    speakers = [f"Speaker {index // 4}" for index in range(80)]
    write_metadata(tmp_path, speakers)
    (task,) = load_tasks(tmp_path)
    assert load_tasks(tmp_path / "meta.csv") == [task] != load_tasks(tmp_path, seed=1)
    assert [len({speakers[int(Path(c.path).stem)] for c in clips}) for clips in get_splits(task)] == [12, 4, 4]
    assert count_clips(task) == (48, 16, 16) and "sampled 16 of 80 train clips by speaker" in caplog.text
    write_metadata(tmp_path, speakers, order=slice(None, None, -1))
    assert list(map(set, get_splits(load_tasks(tmp_path)[0]))) == list(map(set, get_splits(task)))


def test_one_real_speaker_is_divided_by_recording(tmp_path, caplog):
    write_metadata(tmp_path, [index if index % 2 else "only" for index in range(20)])
    assert count_clips(load_tasks(tmp_path)[0]) == (12, 4, 4) and "too few speakers" in caplog.text


def test_metadata_files_take_the_split_of_their_directory(tmp_path):
    for split in ("train", "test"):
        write_metadata(tmp_path / split, [""] * 10, name="metadata.csv")
    (task,) = load_tasks(tmp_path)
    assert count_clips(task) == (8, 2, 10) and task.eval[0].path == str(tmp_path / "test" / "0.wav")


def test_dataset_dict_and_parquet_follow_class_names(create_dataset, tmp_path):
    from datasets import DatasetDict

    dataset = DatasetDict(train=create_dataset("a"), test=create_dataset("b", 4))
    (checked,) = load_tasks(dataset, splits=("eval",))
    assert len(list(tmp_path.glob("cache/rf_prompt_audio/*/*.flac"))) == 4
    (task,) = load_tasks(dataset)
    assert count_clips(task) == (8, 2, 4) and task.eval == checked.eval
    assert all(Path(c.path).read_text().startswith("spoof") == c.label for clips in get_splits(task) for c in clips)
    for split, rows in dataset.items():
        rows.to_parquet(tmp_path / "calls" / "data" / f"{split}-00000-of-00001.parquet")
    assert load_tasks(tmp_path / "calls") == [replace(task, name="calls")]
    assert count_clips(load_tasks(tmp_path / "calls/data/train-00000-of-00001.parquet")[0]) == (6, 2, 2)
    shutil.copytree(tmp_path / "calls" / "data", tmp_path / "configs" / "de")
    shutil.copytree(tmp_path / "calls" / "data", tmp_path / "configs" / "en")
    assert load_tasks(tmp_path / "configs", "en")[0].eval == task.eval
    with pytest.raises(InvalidArgumentError, match="one of: de, en"):
        load_tasks(tmp_path / "configs")


def test_task_column_divides_a_dataset_whatever_the_row_order(create_dataset):
    dataset = create_dataset("a", 20, task=["t10"] * 10 + ["t2"] * 10)
    tasks, shuffled = load_tasks(dataset), load_tasks(dataset.shuffle(0).select([*range(20), 0]))
    assert [(task.name, count_clips(task)) for task in tasks] == [("t2", (6, 2, 2)), ("t10", (6, 2, 2))]
    assert [set(task.dev) for task in tasks] == [set(task.dev) for task in shuffled]


def test_invalid_datasets_are_rejected(create_dataset, tmp_path):
    pd.DataFrame({"audio": [b"a", b"b"], "label": ["real", "cat"]}).to_parquet(tmp_path / "labels.parquet")
    (tmp_path / "corrupt.parquet").write_text("text")
    for dataset, error_type, message in (
        (create_dataset("a").remove_columns("label"), DatasetError, "no label column: found speech"),
        (tmp_path / "labels.parquet", DatasetError, "'cat' in 1 rows"),
        (tmp_path / "corrupt.parquet", DatasetError, "is corrupt"),
        ([1], InvalidArgumentError, "`dataset` is a list"),
    ):
        with pytest.raises(error_type, match=message):
            load_tasks(dataset)


def test_audio_is_materialized_once(create_dataset, tmp_path):
    samples = np.linspace(-1, 1, 200, dtype=np.float32).reshape(2, 100)
    audio = ["a.wav", {"path": "b.wav", "bytes": None}, b"content", {"array": samples, "sampling_rate": 8000}]
    paths = materialize_audio(audio, tmp_path)
    assert paths[:2] == ["a.wav", "b.wav"] and Path(paths[2]).read_bytes() == b"content"
    frames, rate = soundfile.read(paths[3])
    assert rate == 8000 and np.array_equal(frames.T, samples)
    inode = Path(paths[3]).stat().st_ino
    assert materialize_audio(iter(audio), tmp_path) == paths and Path(paths[3]).stat().st_ino == inode
    assert Path(materialize_audio(create_dataset("a")["speech"], tmp_path)[1]).read_text() == "bonafide a1"
    with pytest.raises(InvalidAudioError, match=r"shape \(16, 100\)"):
        materialize_audio([{"array": np.zeros((16, 100)), "sampling_rate": 8000}], tmp_path)


@pytest.mark.parametrize(
    ("write_labels", "directory", "template"),
    [
        (mock_corpora.write_asvspoof2019, "LA/ASVspoof2019_LA_train/flac", "LA_T_{:07}.flac"),
        (mock_corpora.write_asvspoof5, "ASVspoof5/flac_T", "T_{:010}.flac"),
    ],
)
def test_part_of_an_asvspoof_tree_loads(tmp_path, caplog, write_labels, directory, template):
    write_labels(tmp_path, divisor=500)
    (tmp_path / "audio.tar").touch()
    with pytest.raises(DatasetError, match=r"none of the audio.*audio.tar"):
        load_tasks(tmp_path)
    create_files(tmp_path / directory, map(template.format, range(45)))
    (task,) = load_tasks(tmp_path)
    assert sum(count_clips(task)) == 45 and "Found the audio of 45 of the" in caplog.text
    assert {clip.generator[:1] for clip in task.train} == {"", "A"}
    assert load_tasks(tmp_path / directory)[0].eval == task.eval == load_tasks(tmp_path, splits=("eval",))[0].eval


def test_asvspoof_2021_uses_its_eval_subset(tmp_path, caplog):
    lines = [
        f"S{index // 2} LA_E_{index} alaw ita_tx A07 {'spoof' if index % 2 else 'bonafide'} notrim {subset}"
        for index, subset in enumerate(["eval"] * 20 + ["progress"] * 4)
    ]
    mock_corpora.write_lines(tmp_path / "keys/LA/CM/trial_metadata.txt", lines)
    mock_corpora.write_lines(tmp_path / "keys/LA/ASV/trial_metadata.txt", ["invalid"])
    create_files(tmp_path / "ASVspoof2021_LA_eval/flac", [f"LA_E_{index}.flac" for index in range(24)])
    assert count_clips(load_tasks(tmp_path, splits=("eval",))[0]) == (0, 0, 20)
    assert count_clips(load_tasks(tmp_path)[0]) == (12, 4, 4) and "eval split is used for training" in caplog.text
