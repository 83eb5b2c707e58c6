import gc

import pandas as pd
import pytest
import tiny

from rf_prompt_cli import main


@pytest.fixture(autouse=True)
def _freeze_garbage_collector(no_report):
    """Exclude existing objects from garbage collection, which would dominate the time of a tiny run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def toy_dataset(tmp_path_factory):
    return tiny.write_dataset(tmp_path_factory.mktemp("toy"), sizes=(6, 2, 4))


@pytest.fixture(scope="session")
def training_options():
    return ["--num_train_epochs", "1", "--learning_rate", "1e-3", "--precision", "float32", "--use_cpu"]


@pytest.fixture
def run_study_command(toy_dataset, low_frame_rate_backbone, training_options, tmp_path, capsys):
    """Runs `rf-prompt study` into tmp_path/out, and returns its exit status, stdout and stderr."""

    def run_command(name, *options, backbone=low_frame_rate_backbone):
        path_options = ["--dataset", toy_dataset, "--output_dir", tmp_path / "out"]
        path_options += ["--model_name_or_path", backbone] if backbone else []
        status = main(["study", *map(str, [name, *path_options, *training_options, "--disable_tqdm", *options])])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def read_table(tmp_path):
    """Reads tmp_path/out/table.csv, with rows and columns as its index."""

    def read_csv():
        frame = pd.read_csv(tmp_path / "out/table.csv", dtype={"row": str, "column": str, "seeds": str, "note": str})
        return frame.fillna({"note": ""}).set_index([name for name in ("row", "column") if name in frame])

    return read_csv


@pytest.fixture
def write_study(tmp_path):
    """Writes a study file, and returns its path."""

    def write_file(text, encoding="utf-8"):
        (tmp_path / "custom.yaml").write_text(text, encoding=encoding)
        return tmp_path / "custom.yaml"

    return write_file
