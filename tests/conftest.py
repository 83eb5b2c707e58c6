import gc
import os
from pathlib import Path

import pytest

# The Hugging Face libraries read this when they are imported.
os.environ["HF_HUB_OFFLINE"] = "1"
# Tiny models gain nothing from threads, which contend for cores on a loaded machine.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Exempt the imported libraries from garbage collection, which `Trainer` triggers for every task."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs the reference material in ../shared")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _isolated_feature_cache(tmp_path_factory):
    os.environ["RF_PROMPT_CACHE"] = str(tmp_path_factory.mktemp("feature-cache"))


@pytest.fixture(scope="module")
def no_report():
    """Skip the HTML report, which takes longer to render than a tiny run takes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rf_prompt_peft.training.run.write_run_report", lambda *_: None)
        yield


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    import tiny

    directory = tmp_path_factory.mktemp("backbone")
    tiny.create_backbone().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def low_frame_rate_backbone(tmp_path_factory):
    import tiny

    directory = tmp_path_factory.mktemp("backbone")
    tiny.create_backbone(**tiny.LOW_FRAME_RATE).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_dataset(tmp_path_factory):
    import tiny

    return tiny.write_dataset(tmp_path_factory.mktemp("dataset"))
