from pathlib import Path

import pytest

from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.errors import InvalidAudioError


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def list_names(root):
    return [Path(file).relative_to(root).as_posix() for file in find_audio_files(root)]


def test_files_precede_subdirectories_in_name_order(tmp_path):
    expected = ["b.wav", "z.WAV", "a/z.mp3", "a/b/a.flac", "a-b/a.wav"]
    create_files(tmp_path, [*expected, ".hidden.wav", ".hidden/a.wav", "notes.txt"])
    assert list_names(tmp_path) == expected


def test_phone_suffixes_are_listed(tmp_path):
    expected = [f"memo.{suffix}" for suffix in ("3g2", "3ga", "3gpp", "awb", "gsm", "m4a", "m4r", "qta", "spx")]
    create_files(tmp_path, expected)
    assert list_names(tmp_path) == expected


@pytest.mark.parametrize(
    ("links", "added"),
    [
        ({"a": "root/m", "z": "root/m"}, []),
        ({"a": "root/m/n"}, []),
        ({"m/n/parent": "root/m", "m/root": "root"}, []),
        ({"parent": "."}, []),
        ({"x": "external", "y": "external"}, ["x/c.wav"]),
    ],
)
def test_linked_directory_is_listed_once(tmp_path, links, added):
    create_files(tmp_path, ["root/m/a.wav", "root/m/n/b.wav", "external/c.wav"])
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target, target_is_directory=True)
    assert list_names(tmp_path / "root") == ["m/a.wav", "m/n/b.wav", *added]


@pytest.mark.parametrize(("name", "message"), [(".", "holds no audio files"), ("absent", "absent cannot be listed")])
def test_directory_without_audio_raises(tmp_path, name, message):
    with pytest.raises(InvalidAudioError, match=message):
        find_audio_files(tmp_path / name)
