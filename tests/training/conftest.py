import pytest
import tiny

from rf_prompt_cli import main


@pytest.fixture(scope="session")
def tiny_backbone(low_frame_rate_backbone):
    """The head dominates the time of a step, and its cost is proportional to the frame count."""
    return low_frame_rate_backbone


@pytest.fixture(scope="session")
def full_frame_rate_backbone(tmp_path_factory):
    """For tests of a memory's accuracy on speech."""
    directory = tmp_path_factory.mktemp("backbone")
    tiny.create_backbone().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def finished_run(tiny_dataset, low_frame_rate_backbone, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(tiny.build_train_command(tiny_dataset, low_frame_rate_backbone, directory)) == 0
    return directory
