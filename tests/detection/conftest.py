import pytest
import tiny

from rf_prompt_cli import main
from rf_prompt_peft import Detector


@pytest.fixture(scope="session")
def run(tiny_dataset, tiny_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(tiny.build_train_command(tiny_dataset, tiny_backbone, directory)) == 0
    return directory


@pytest.fixture(scope="session")
def detector(run):
    return Detector.from_pretrained(run / "adapter", precision="float32")
