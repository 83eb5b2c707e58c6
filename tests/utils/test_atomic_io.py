from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from rf_prompt_peft.errors import OutputError
from rf_prompt_peft.utils.atomic_io import replace_directory, replace_file, translate_disk_full_error

resource = pytest.importorskip("resource")

SIZE = 2 * 10**7
WRITERS = {
    "torch": lambda path: torch.save(torch.zeros(SIZE // 4), path),
    "safetensors": lambda path: save_file({"x": torch.zeros(SIZE // 4)}, path),
    "python": lambda path: path.write_bytes(bytes(SIZE)),
}


@contextmanager
def limit_file_size():
    """The limit leaves capacity for pytest's captured output."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", WRITERS)
def test_disk_full_error_keeps_old_directory(tmp_path, writer):
    def replace_adapter(write):
        with replace_directory(tmp_path / "adapter", tmp_path / "staging") as staging:
            write(staging / "weights")

    replace_adapter(lambda path: path.with_name("old").touch())
    with pytest.raises(OutputError, match=r"disk is full at .*adapter\. Free"), limit_file_size():
        replace_adapter(WRITERS[writer])
    assert [path.name for path in tmp_path.rglob("*")] == ["adapter", "old"]
    replace_adapter(lambda path: path.touch())
    assert [path.name for path in tmp_path.rglob("*")] == ["adapter", "weights"]


def test_disk_full_error_keeps_old_file(tmp_path):
    replace_file(tmp_path / "scores.csv", b"old")
    with pytest.raises(OutputError, match="disk is full"), limit_file_size():
        replace_file(tmp_path / "scores.csv", bytes(SIZE))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_other_errors_are_not_translated(tmp_path):
    with pytest.raises(RuntimeError, match="does not exist"), translate_disk_full_error(tmp_path):
        torch.save({}, tmp_path / "absent/file")
