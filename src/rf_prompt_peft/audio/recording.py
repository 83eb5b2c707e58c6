"""The input and the output of the decoders."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

MAX_SECONDS, MAX_CHANNELS = 48 * 3600, 1_024


@dataclass(frozen=True)
class Recording:
    """The file at `name` or, if there is `content`, a file's bytes or an array of samples at `rate`."""

    name: str
    content: Any = None
    rate: float | None = None
    # Decoding raises `InvalidAudioError` beyond these limits.
    max_seconds: float = MAX_SECONDS
    max_channels: int = MAX_CHANNELS

    def is_rereadable(self) -> bool:
        """Return false for a pipe or a device, which can be read only once."""
        path = Path(self.name)
        return self.content is not None or not (path.is_fifo() or path.is_char_device() or path.is_socket())

    def open_file(self) -> IO[bytes]:
        return Path(self.name).open("rb", 0) if self.content is None else io.BytesIO(self.content)


class Block(NamedTuple):
    rate: float
    # float32, as (frame, channel).
    frames: np.ndarray
    # Whether `frames` is silence that replaces undecodable audio.
    is_lost: bool = False


def sum_seconds(blocks: Iterable[Block]) -> float:
    return sum(len(block.frames) / block.rate for block in blocks)


def convert_to_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    # Python's own integers become int64, and no PCM is that wide: 16-bit is assumed.
    half = 2 ** (8 * samples.itemsize - 1) if samples.itemsize < 8 else 2**15
    return samples.astype(np.float32) / half - (samples.dtype.kind == "u")
