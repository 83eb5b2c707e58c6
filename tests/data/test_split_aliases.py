import shutil

import pytest

from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.metrics.trials import read_trials


def test_manifests_are_found_under_split_aliases(tiny_dataset, tmp_path):
    dataset = shutil.copytree(tiny_dataset, tmp_path / "dataset")
    expected = load_tasks(str(dataset))
    for old, new in {"train.csv": "Train.CSV", "dev.csv": "validation.tsv", "eval.csv": "test.csv"}.items():
        (dataset / "t2" / old).rename(dataset / "t2" / new)
    assert load_tasks(str(dataset)) == expected

    shutil.copy(dataset / "t2/test.csv", dataset / "t2/eval.csv")
    with pytest.raises(DatasetError, match="both list the eval split"):
        load_tasks(str(dataset))


@pytest.mark.parametrize("subset", [None, "test"])
def test_key_subsets_accept_split_aliases(tmp_path, subset):
    (tmp_path / "scores.csv").write_text("id,score\na,1\nb,2\nc,3\nd,4\n")
    (tmp_path / "key.csv").write_text("id,label,split\na,real,eval\nb,fake,Test\nc,fake,test\nd,real,train\n")
    trials, _ = read_trials(tmp_path / "scores.csv", tmp_path / "key.csv", subset)
    assert trials["utt_id"].tolist() == ["a", "b", "c"]
