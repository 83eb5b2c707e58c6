"""Discovery of the audio and video files in a directory tree."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from rf_prompt_peft.errors import InvalidAudioError

logger = logging.getLogger(__name__)

AUDIO_SUFFIXES = frozenset(
    """.wav .wave .bwf .w64 .rf64 .flac .mp3 .mp2 .mpga .ogg .oga .opus .spx .aif .aiff .aifc .au .snd .caf .sph .m4a
    .m4b .m4r .qta .aac .adts .ac3 .eac3 .amr .awb .gsm .qcp .3ga .wma .wv .ape .mka .weba .mp4 .m4v .mov .qt .mkv
    .webm .avi .wmv .asf .flv .3gp .3gpp .3g2 .3gp2 .3gpp2 .mpg .mpeg .ogv .mts .m2ts""".split()  # noqa: SIM905
)


def find_audio_files(directory: str | os.PathLike[str]) -> list[str]:
    """List the non-hidden audio and video files in a directory tree, in name order."""
    files = sorted(_walk_files(Path(directory)), key=lambda file: (file.parent.parts, file.name))
    if others := [file for file in files if file.suffix.lower() not in AUDIO_SUFFIXES]:
        logger.info(
            "Skipped %d files in %s without an audio suffix, such as %r.", len(others), directory, others[0].name
        )
    if len(others) == len(files):
        raise InvalidAudioError(f"{directory} holds no audio files. Pass WAV, FLAC, MP3, M4A or similar files.")
    return [str(file) for file in files if file.suffix.lower() in AUDIO_SUFFIXES]


def _walk_files(root: Path) -> Iterator[Path]:
    """Visit each directory once, by a path without symbolic links if it has one."""
    # A link to an ancestor of `root` is a cycle, and would add every sibling of `root`.
    visited, queue = set(root.resolve().parents), deque([root])
    while queue:
        directory = queue.popleft()
        if (target := directory.resolve()) in visited:
            continue
        visited.add(target)
        try:
            for path in sorted(path for path in directory.iterdir() if path.name[0] != "."):
                if not path.is_dir():
                    yield path
                elif path.is_symlink():
                    queue.append(path)
                else:
                    queue.appendleft(path)
        except OSError as error:
            raise InvalidAudioError(
                f"{error.filename} cannot be listed ({error.strerror}). Check its permissions."
            ) from error
