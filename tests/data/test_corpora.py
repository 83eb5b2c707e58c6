import gzip
import shutil

import pytest
from mock_corpora import write_corpora

from rf_prompt_peft.data import load_tasks
from rf_prompt_peft.data.preparing import paper, sources
from rf_prompt_peft.data.preparing.corpora import CORPORA
from rf_prompt_peft.utils.error_collector import ErrorCollector

SIZES_BY_DATASET = [[4900, 4505, 9832], [3200, 3535, 8525], [4800, 4800, 10000], [6300, 6360, 11643]]
TABLE_4 = {
    "protocol_1": SIZES_BY_DATASET,
    "protocol_2": [[4800, 4800, 10000]] * 4,
    "protocol_3": [[4704, 5526, 10600], [5819, 5019, 10380], [4800, 4800, 10000], [3877, 3855, 9020]],
    "protocol_4": SIZES_BY_DATASET,
    "rami": [[4800, 4800, 10000]] * 4,
}


@pytest.fixture
def data_root(tmp_path, monkeypatch):
    """The data root of mock corpora. They and the paper's quotas are scaled to 1/100."""
    write_corpora(tmp_path / "root", divisor=100)

    def get_scaled_quotas(datasets):
        return {key: count // 100 for key, count in paper.get_quotas(datasets).items()}

    monkeypatch.setattr(sources, "get_quotas", get_scaled_quotas)
    return tmp_path / "root"


@pytest.mark.slow
def test_full_size_corpora_reproduce_table_4(shared, tmp_path, run_prepare, load_protocol):
    write_corpora(tmp_path / "root")
    for file in (shared / "corpora" / "asvspoof2019_la").glob("*.gz"):
        (tmp_path / "root/LA/ASVspoof2019_LA_cm_protocols" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    assert run_prepare("--data_root", tmp_path / "root", "--skip_audio_check")[0] == 0
    for protocol, expected_sizes in TABLE_4.items():
        splits = [load_protocol(protocol)[split].to_pandas() for split in ("train", "validation", "test")]
        sizes = zip(*(rows.groupby("task").size() for rows in splits), strict=True)
        assert list(map(list, sizes)) == expected_sizes
    generators = [rows.query("label == 1").groupby("task")[["dataset", "generator"]].value_counts() for rows in splits]
    expected_counts = [[5, 24, 6, 5], [6, 23, 6, 5], [9, 32, 7, 13]]
    assert [counts.groupby("task").size().tolist() for counts in generators] == expected_counts


def test_audio_is_found_in_alternative_layouts(data_root, tmp_path, run_prepare, load_protocol):
    (data_root / "LA").rename(tmp_path / "LA")
    (data_root / "asvspoof").mkdir()
    (data_root / "asvspoof" / "LA").symlink_to(tmp_path / "LA")
    (data_root / "AT-ADD-Track2/T2/label").rename(data_root / "AT-ADD-Track2/T2/labels")
    for directory in ("ASVspoof5/flac_E", "CodecFake/val", "CodecFake/C1"):
        (data_root / directory).mkdir()
    status, _, stderr = run_prepare("--data_root", data_root)
    assert status == 1 and "Audio files that do not exist" in stderr and not (tmp_path / "out").exists()

    run_prepare("--data_root", data_root, "--skip_audio_check")
    paths = [path for split in load_protocol().values() for path in split["path"]]
    assert {path.rpartition("/")[0] for path in paths} == {
        *(f"asvspoof/LA/ASVspoof2019_LA_{split}/flac" for split in ("train", "dev", "eval")),
        *(f"ASVspoof5/flac_{letter}" for letter in "TDE"),
        *(f"CodecFake/{name}" for name in ("train", "val", "C1", *(f"test/C{index}" for index in range(2, 8)))),
        *(f"AT-ADD-Track2/T2/{split}" for split in ("train", "dev", "eval")),
    }
    for path in paths:
        (data_root / path).parent.mkdir(parents=True, exist_ok=True)
        (data_root / path).touch()
    assert run_prepare("--data_root", data_root)[0] == 0
    assert load_tasks(str(tmp_path / "out"), "protocol_1")[3].name == "a3_atadd_t2_speech"


def test_missing_corpora_are_reported_and_can_be_skipped(data_root, run_prepare, load_protocol):
    (data_root / "AT-ADD-Track2/T2/label/eval.csv").unlink()
    shutil.rmtree(data_root / "CodecFake")
    status, _, stderr = run_prepare("--data_root", data_root, "--skip_audio_check")
    assert status == 1
    for fragment in (
        "no label/eval.csv",
        "xieyuankun/AT-ADD-Track2",
        "CodecFake is missing",
        "--allow_missing",
        "rami",
    ):
        assert fragment in stderr
    status, _, stderr = run_prepare("--data_root", data_root, "--skip_audio_check", "--allow_missing")
    assert status == 0 and "a subset of the paper's pool" in stderr
    assert set(load_protocol("protocol_2")["test"]["task"]) == {"b0_classical_waveform", "b1_neural_vocoder"}


def test_unknown_generators_and_truncated_files_are_reported_together(data_root, run_prepare):
    labels = data_root / "AT-ADD-Track2/T2/label/train.csv"
    labels.write_text(labels.read_text().replace("BigVGAN", "NewTTS").replace("ChatTTS", "chat-tts"))
    (data_root / "CodecFake/label/dev.txt").write_text("p226_1.wav real 0\n")
    status, _, stderr = run_prepare("--data_root", data_root, "--skip_audio_check")
    assert status == 1
    assert "Table 6 (1): atadd_track2_speech/NewTTS" in stderr and "codecfake dev has 0 of 24 M3 clips" in stderr


def test_conflicting_label_files_are_rejected(data_root, run_prepare):
    (data_root / "ASVspoof5.train.tsv").write_text("other")
    assert "either could be the label file" in run_prepare("--data_root", data_root)[2]


@pytest.mark.parametrize(
    ("corpus_index", "file", "first_fake"),
    [
        (1, "asvspoof5/quoted/ASVspoof5.eval.track_1.tsv", ["E_0009538969", "A26", "E_0009538969.flac"]),
        (2, "codecfake/quoted/train.txt", ["F01_SSB13650058", "F01", "F01_SSB13650058.wav"]),
    ],
)
def test_excerpts_of_official_label_files_are_parsed(shared, corpus_index, file, first_fake):
    with ErrorCollector() as errors:
        rows = CORPORA[corpus_index].read_labels(shared / "corpora" / file, errors)
    assert sorted(rows["label"]) == [0, 1, 1]
    assert rows.query("label == 1")[["utt_id", "generator", "file"]].iloc[0].tolist() == first_fake
