import shutil
from collections import Counter
from dataclasses import replace

import pytest

from rf_prompt_peft.data import Clip, Task, limit_fakes, load_tasks
from rf_prompt_peft.errors import DatasetError, InvalidArgumentError
from rf_prompt_peft.labels import FAKE

PROTOCOL_DIRECTORIES = ("protocol_2_dataset_real_mechanism_fake", "protocol_5_rami")


def write_task(directory, audio_directory, prefix="", name=None):
    directory.mkdir(parents=True)
    audio_directory.mkdir(parents=True, exist_ok=True)
    for split in ("train", "dev", "eval"):
        rows = [(f"{name or directory.name}_{split}_{index}", index % 2) for index in (3, 0, 2, 1)]
        lines = [f"{utt_id},{prefix}{utt_id}.wav,{label}\n" for utt_id, label in rows]
        (directory / f"{split}.csv").write_text("utt_id,audio_path,label\n" + "".join(lines))
        for utt_id, _ in rows:
            (audio_directory / f"{utt_id}.wav").touch()


def append_line(file, line):
    file.write_text(f"{file.read_text()}{line}\n")


@pytest.fixture
def dataset(tmp_path):
    for name in ("task10", "task2"):
        write_task(tmp_path / name, tmp_path / "audio", "../audio/")
    return tmp_path


@pytest.fixture
def manifests(tmp_path):
    directory = tmp_path / "unpacked" / "five_protocols"
    write_task(directory / "master", tmp_path / "root" / "corpus", "corpus/", "x")
    for protocol, names in zip(PROTOCOL_DIRECTORIES, ("xy", "yx"), strict=True):
        for index, name in enumerate(names):
            write_task(directory / protocol / f"b{index}", tmp_path / "root" / "corpus", "corpus/", name)
    return directory


def test_tasks_are_sorted_by_name_and_rows_keep_file_order(dataset):
    first, second = load_tasks(str(dataset))
    assert (first.name, second.name) == ("task2", "task10")
    assert first.dev[0] == Clip("task2_dev_3", str(dataset / "audio" / "task2_dev_3.wav"), FAKE)
    assert [clip.utt_id[-1] for clip in first.train] == list("3021")
    assert load_tasks(str(dataset / "task2")) == [first]


def test_all_errors_are_reported_together(dataset):
    (dataset / "audio" / "task2_eval_0.wav").unlink()
    append_line(dataset / "task2" / "train.csv", "invalid,../audio/invalid.wav,maybe")
    append_line(dataset / "task2" / "train.csv", "task10_train_0,../audio/task10_train_0.wav,0")
    append_line(dataset / "task2" / "dev.csv", "renamed,../audio/./task2_train_1.wav,1")
    (dataset / "task10" / "dev.csv").write_text("utt_id,audio_path,label\ntask10_dev_0,../audio/task10_dev_0.wav,0\n")
    with pytest.raises(DatasetError, match="5 errors") as error:
        load_tasks(str(dataset))
    for fragment in (
        "line 6 has 'maybe'",
        "task10/dev has no fake clip",
        "task10_train_0 (in task2/train and task10/train)",
        "task2_train_1.wav (in task2/train and task2/dev)",
        "task2_eval_0.wav",
    ):
        assert fragment in str(error.value)


def test_only_training_rows_may_repeat(dataset):
    append_line(dataset / "task2" / "train.csv", "task2_train_1,../audio/task2_train_1.wav,1")
    assert len(load_tasks(str(dataset))[0].train) == 5
    append_line(dataset / "task2" / "eval.csv", "task2_eval_1,../audio/task2_eval_1.wav,1")
    with pytest.raises(DatasetError, match="task2_eval_1"):
        load_tasks(str(dataset))


def test_invalid_arguments_are_rejected(dataset):
    for arguments, error_type, message in (
        ((dataset / "audio",), DatasetError, "holds no tasks"),
        ((dataset / "absent",), DatasetError, "does not exist"),
        (("name-without-namespace",), DatasetError, "does not exist"),
        ((dataset / "task2" / "train.csv",), DatasetError, "prepare --pool"),
        ((dataset, "rami"), InvalidArgumentError, "Omit `protocol`"),
        ((dataset, None, dataset / "absent"), InvalidArgumentError, "`data_root` is"),
    ):
        with pytest.raises(error_type, match=message):
            load_tasks(*arguments)


def test_missing_manifest_is_reported(dataset):
    (dataset / "task2" / "eval.csv").unlink()
    with pytest.raises(DatasetError, match=r"Missing manifests \(1\).*eval.csv"):
        load_tasks(str(dataset))


def test_missing_dev_manifest_is_sampled_from_train(dataset):
    expected = load_tasks(dataset)
    (dataset / "task2" / "dev.csv").unlink()
    for index in range(4):
        append_line(
            dataset / "task2" / "train.csv", f"task2_train_{index},../audio/task2_train_{index}.wav,{index % 2}"
        )
    first, second = load_tasks(dataset)
    assert second == expected[1] and first.eval == expected[0].eval
    assert sorted(clip.label for clip in first.dev) == [0, 1] and len(first.train) == 4
    assert set(first.train) == set(expected[0].train) - set(first.dev)
    for split in ("train", "dev"):
        assert getattr(load_tasks(dataset, splits=(split,))[0], split) == getattr(first, split)


def test_eval_split_loads_without_the_other_splits(dataset):
    expected = [replace(task, train=[], dev=[]) for task in load_tasks(dataset)]
    (dataset / "task10" / "train.csv").write_text("invalid")
    for file in (*dataset.glob("audio/*_train_*"), *dataset.glob("*/dev.csv"), dataset / "task2" / "train.csv"):
        file.unlink()
    assert load_tasks(dataset, splits=("eval",)) == expected
    with pytest.raises(InvalidArgumentError, match="`splits`"):
        load_tasks(dataset, splits="eval")


def test_authors_manifests_load_by_protocol(manifests, tmp_path, monkeypatch):
    rami = load_tasks(str(manifests), data_root=str(tmp_path / "root"))
    assert rami[0].train[0].utt_id == "y_train_3"
    monkeypatch.setenv("RFPROMPT_DATA_ROOT", str(tmp_path / "root"))
    assert (
        load_tasks(str(manifests / PROTOCOL_DIRECTORIES[1]), "rami") == load_tasks(str(manifests.parent), "5") == rami
    )
    assert load_tasks(str(manifests), "protocol_2")[0].train[0].utt_id == "x_train_3"
    with pytest.raises(InvalidArgumentError, match="one of: protocol_2, rami"):
        load_tasks(str(manifests), "protocol_1")


def test_authors_zip_is_prepared_unchanged(manifests, tmp_path, run_prepare, load_protocol):
    archive, root = shutil.make_archive(tmp_path / "protocols", "zip", manifests.parent), tmp_path / "root"
    status, stdout, _ = run_prepare("--manifests", archive, "--data_root", root)
    assert status == 0 and "No protocol_1" in stdout
    for protocol in ("protocol_2", "rami"):
        assert load_tasks(str(tmp_path / "out"), protocol) == load_tasks(str(manifests), protocol, str(root))
    assert load_protocol()["train"][0]["path"] == "corpus/y_train_3.wav"


def test_manifests_with_different_pools_are_rejected(manifests, run_prepare):
    append_line(manifests / PROTOCOL_DIRECTORIES[0] / "b0" / "eval.csv", "extra,corpus/extra.wav,1")
    status, _, stderr = run_prepare("--manifests", manifests, "--skip_audio_check")
    assert status == 1 and "extra in eval (listed by protocol_2)" in stderr


@pytest.mark.parametrize("unique", [1, 7, 30])
def test_limit_fakes_samples_evenly_and_keeps_the_clip_count(unique):
    clips = [Clip(str(index), f"/{index}.wav", index % 2, "corpus", f"g{index % 3}") for index in range(120)]
    task = Task("task", clips, clips[:2], clips[2:4])
    limited = limit_fakes(task, unique, seed=1)
    repeats = Counter(clip for clip in limited.train if clip.label == FAKE)
    assert len(repeats) == unique and repeats.total() == 60 and max(repeats.values()) - min(repeats.values()) <= 1
    generators = Counter(clip.generator for clip in repeats).values()
    assert len(generators) == min(unique, 3) and max(generators) - min(generators) <= 1
    assert (limited.train[::2], limited.dev, limited.eval) == (clips[::2], task.dev, task.eval)
    assert set(limit_fakes(replace(task, train=clips[::-1]), unique, seed=1).train) == set(limited.train)
    assert limit_fakes(task, unique, seed=2) != limited
    assert limit_fakes(task, 61, seed=1) == task
    with pytest.raises(InvalidArgumentError, match="at least one"):
        limit_fakes(task, 0, seed=1)
