import pytest

from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.metrics import evaluate_scores
from rf_prompt_peft.metrics.suffixes import AMBIGUOUS, NO_MATCH, match_paths

SCORES = "path,score\ntest/real/1.wav,2\ntest/real/2.wav,1\ntest/fake/1.wav,-1\ntest/fake/2.wav,-2\n"


@pytest.fixture
def evaluate_text(tmp_path):
    def write_and_evaluate(scores, key=None):
        (tmp_path / "scores.csv").write_text(scores)
        (tmp_path / "key.csv").write_text(key or "")
        metrics = evaluate_scores(tmp_path / "scores.csv", key and tmp_path / "key.csv").metrics
        return metrics["real"], metrics["fake"], round(metrics["eer"], 1)

    return write_and_evaluate


@pytest.mark.parametrize(
    ("path", "key_paths", "expected"),
    [
        ("a/b/c/1.wav", ["x/c/1.wav", "y/b/c/1.wav", "1.wav"], 1),
        ("C:\\data\\fake\\1.WAV", ["real/1.wav", "$ROOT/fake/1.aiff"], 1),
        ("a/1.wav", ["b/1.wav", "1.wav"], 1),
        ("a/1.mp3", ["1.wav", "1.mp3"], 1),
        ("a/v1.5.webm", ["v1.4", "v1.5"], 1),
        ("a/1.ogg", ["1.wav", "1.mp3"], AMBIGUOUS),
        ("1.wav", ["real/1.wav", "fake/1.wav"], AMBIGUOUS),
        ("a/11.wav", ["a/1.wav"], NO_MATCH),
    ],
)
def test_longest_unique_suffix_matches(path, key_paths, expected):
    assert match_paths([path], key_paths).tolist() == [expected]


def test_many_paths_with_one_file_name_match():
    key_paths = [f"{index}/audio.wav" for index in range(20_000)]
    assert match_paths([f"data/{path}" for path in key_paths], key_paths).tolist() == list(range(20_000))


def test_equal_file_names_in_different_directories_join(evaluate_text):
    key = "path,label\nreal/1.wav,real\nreal/2.wav,real\nfake/1.wav,fake\nfake/2.wav,fake\n"
    assert evaluate_text(SCORES, key) == (2, 2, 0)
    with pytest.raises(DatasetError, match=r"match the same row .* \(4\)"):
        evaluate_text(SCORES, "id,label\n1,real\n2,fake\n")
    with pytest.raises(DatasetError, match=r"match several rows .* \(1\): 1.wav"):
        evaluate_text("path,score\n1.wav,2\n", key)


def test_key_without_label_column_is_rejected(evaluate_text):
    with pytest.raises(DatasetError, match=r"key.csv has no label column: found 'file,speaker,attack'"):
        evaluate_text(SCORES, "file,speaker,attack\nreal/1.wav,s1,a00\nfake/1.wav,s1,a07\n")


def test_quotes_in_a_transcript_lose_no_trial(evaluate_text):
    rows = ['2\treal\t"Go, he said.', "-1\tfake\tNo.", "-2\treal\tWhy?", '1\tfake\tSo," she said.', "-3\tfake\tA"]
    assert evaluate_text("\n".join(["score\tlabel\ttext", *rows, "3\treal\tB"])) == (3, 3, 33.3)
