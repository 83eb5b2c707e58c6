"""Conversion of paths, directories, bytes, arrays and dataset columns to a sequence of recordings."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rf_prompt_peft.audio.discovery import find_audio_files
from rf_prompt_peft.audio.recording import Recording
from rf_prompt_peft.errors import InvalidArgumentError, InvalidAudioError

_MAX_CHANNEL_ROWS, _MIN_ROW_CORRELATION = 8, 0.99


@dataclass(frozen=True)
class InvalidDirectory:
    name: str
    error: InvalidAudioError


def iterate_recordings(audio: Any, sampling_rate: float | None = None) -> Iterator[Recording | InvalidDirectory]:
    """Lazily yield the recordings in `audio`. A directory without recordings yields its error."""
    for index, item in enumerate(_list_items(audio)):
        if isinstance(item, Recording | InvalidDirectory):
            yield item
        elif isinstance(item, str | os.PathLike) and Path(item).is_dir():
            try:
                yield from map(Recording, find_audio_files(item))
            except InvalidAudioError as error:
                yield InvalidDirectory(os.fspath(item), error)
        else:
            yield _create_recording(item, f"<recording {index}>", sampling_rate)


def _list_items(audio: Any) -> Iterable[Any]:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(audio, datasets.Column | datasets.IterableColumn):
        table, column = audio.source, audio.column_name
        # Decoding it here, and not in `datasets`, needs no torchcodec and keeps long files out of memory.
        if isinstance((getattr(table, "features", None) or {}).get(column), datasets.Audio):
            return table.cast_column(column, datasets.Audio(decode=False))[column]
    is_single = isinstance(audio, str | bytes | Mapping | np.ndarray | torch.Tensor) or _is_pair(audio)
    if isinstance(audio, np.ndarray) and audio.dtype.kind in "OU":
        return audio.tolist()
    return [audio] if is_single or not isinstance(audio, Iterable) else audio


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Real)


def _create_recording(item: Any, name: str, rate: float | None) -> Recording:
    # A mapping is one recording by construction, as in a dataset's audio column.
    if is_mapping := isinstance(item, Mapping):
        name, rate = str(item.get("path") or name), item.get("sampling_rate", rate)
        item = next((item[key] for key in ("array", "raw", "bytes", "path") if item.get(key) is not None), item)
    elif _is_pair(item):
        item, rate = item
    if isinstance(item, str | os.PathLike):
        return Recording(os.fspath(item))
    if isinstance(item, bytes):
        return Recording(name, item)
    if not isinstance(item, np.ndarray | torch.Tensor | list):
        raise InvalidArgumentError(
            f"{name} is a {type(item).__name__}. Pass paths, files' bytes, (array, sampling_rate) pairs, "
            'or a dataset\'s audio column, such as dataset["audio"].'
        )
    if rate is None:
        raise InvalidArgumentError(
            f"{name} is an array with no sample rate. Pass sampling_rate=, or (array, rate) pairs."
        )
    if isinstance(item, torch.Tensor):
        item = (item.float() if item.is_floating_point() else item).numpy(force=True)
    recording = Recording(name, item, rate)
    if not is_mapping:
        _reject_batch(recording)
    return recording


def _reject_batch(recording: Recording) -> None:
    """Rows with different waveforms could be channels or recordings."""
    rows = np.asarray(recording.content)
    # The detector reports an array that is not numeric in its result.
    if rows.ndim == 2 and 1 < len(rows) < rows.shape[1] and rows.dtype.kind in "iuf":
        with np.errstate(invalid="ignore", divide="ignore"):
            if len(rows) <= _MAX_CHANNEL_ROWS and (np.abs(np.corrcoef(rows)) >= _MIN_ROW_CORRELATION).all():
                return
        raise InvalidArgumentError(
            f"{recording.name} has shape {rows.shape}, which could be {len(rows)} recordings or {len(rows)} channels. "
            "Pass list(array) for recordings, or array.T for channels."
        )
