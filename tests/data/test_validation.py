import shutil

import pytest

from rf_prompt_peft.data import Clip, Task, load_tasks
from rf_prompt_peft.data.validation import check_audio_leakage
from rf_prompt_peft.errors import DatasetError


def create_task(name, *splits):
    return Task(name, *([Clip(path, path, 0) for path in paths] for paths in splits))


@pytest.mark.parametrize(("source", "location"), [("a", "t1/train"), ("b", "t1/dev"), ("e", "t2/train")])
def test_eval_audio_under_another_name_is_rejected(source, location):
    tasks = [create_task("t1", "a", "b", "cd"), create_task("t2", "e", "f", "g")]
    digests = {path: path for path in "abcdefg"} | {"c": source}
    with pytest.raises(DatasetError, match=rf"\(1\): c in t1/eval equals {source} in {location}"):
        check_audio_leakage(tasks, digests)
    check_audio_leakage(tasks, digests, ignored_paths={source})


def test_copies_that_do_not_reach_eval_are_accepted():
    check_audio_leakage([create_task("t", "aab", "c", "def")], dict(zip("abcde", "xxxyy", strict=True)))


@pytest.mark.parametrize(
    ("prefix", "message"),
    [
        *((name, f"placeholder {name}") for name in ("$ROOT", "${ROOT}", "%ROOT%", "<root>")),
        ("corpus", "corpus.tar.gz"),
    ],
)
def test_missing_audio_names_the_placeholder_or_archive(tmp_path, prefix, message):
    (tmp_path / "corpus.tar.gz").touch()
    for split in ("train", "dev", "eval"):
        rows = "".join(f"{split}{label},{prefix}/{split}{label}.wav,{label}\n" for label in (0, 1))
        (tmp_path / f"{split}.csv").write_text(f"id,path,label\n{rows}")
    with pytest.raises(DatasetError) as error:
        load_tasks(str(tmp_path))
    assert message in str(error.value)


def test_zipped_corpus_is_named(tmp_path, run_prepare):
    (tmp_path / "LA").mkdir()
    (tmp_path / "LA" / "1.flac").touch()
    archive = shutil.make_archive(tmp_path / "corpora" / "LA", "zip", tmp_path, "LA")
    assert f"need extracting: {archive}" in run_prepare("--data_root", tmp_path / "corpora")[2]
    for dataset, message in ((archive, "extract it"), (tmp_path / "corpora", "need extracting: .*LA.zip")):
        with pytest.raises(DatasetError, match=message):
            load_tasks(str(dataset))
