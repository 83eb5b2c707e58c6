import pandas as pd
import pytest

from rf_prompt_cli import main


@pytest.fixture
def write_pool(tmp_path):
    """A function that writes a pool of two datasets and two mechanisms, edited by `transform`, with empty audio."""

    def write_pool_file(transform=lambda rows: rows):
        rows = pd.DataFrame(
            [
                (f"{index:03}{split}{generator}", label, dataset, generator, mechanism, split)
                for dataset in ("calls", "books")
                for split in ("train", "dev", "eval")
                for label, generator, mechanism in ((0, "-", ""), (1, "g1", "tts"), (1, "g2", "vc"))
                for index in range(4)
            ],
            columns=["utt_id", "label", "dataset", "generator", "mechanism", "split"],
        )
        rows["audio_path"] = "audio/" + rows["dataset"] + "_" + rows["utt_id"] + ".wav"
        (tmp_path / "audio").mkdir(exist_ok=True)
        for path in rows["audio_path"]:
            (tmp_path / path).touch()
        transform(rows).to_csv(tmp_path / "pool.csv", index=False)
        return tmp_path / "pool.csv"

    return write_pool_file


@pytest.fixture
def run_prepare(tmp_path, capsys):
    """A function that runs `rf-prompt prepare` into tmp_path/out, and returns the exit status, stdout and stderr."""

    def run_command(*arguments):
        status = main(["prepare", "--output_dir", str(tmp_path / "out"), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def load_protocol(tmp_path):
    """A function that reads a protocol of tmp_path/out with `datasets.load_dataset`."""
    from datasets import load_dataset

    return lambda protocol=None: load_dataset(str(tmp_path / "out"), protocol, cache_dir=str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def unset_data_root(monkeypatch):
    monkeypatch.delenv("RFPROMPT_DATA_ROOT", raising=False)
