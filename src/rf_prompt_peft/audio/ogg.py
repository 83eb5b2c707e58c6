"""Splitting of an Ogg file into its chained streams.

FFmpeg stops where a chained stream changes the sample rate or the channel count, and after 64 kB without a page.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import IO

CAPTURE_PATTERN = b"OggS\0"
_HEADER_BYTES = 27
_MAX_PAGE_BYTES = 65_307
_BEGINNING_OF_STREAM = 2


class PageReader:
    """A forward-only file object over Ogg pages."""

    def __init__(self, pages: Iterator[bytes]) -> None:
        self._pages, self._buffer = pages, b""

    def read(self, size: int) -> bytes:
        self._buffer = self._buffer or next(self._pages, b"")
        content, self._buffer = self._buffer[:size], self._buffer[size:]
        return content


def split_chain(file: IO[bytes]) -> Iterator[PageReader]:
    for _, pages in groupby(_read_pages(file), key=lambda item: item[0]):
        yield PageReader(page for _, page in pages)


def _read_pages(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each page with the index of its chained stream, and skip the bytes between pages."""
    buffer, stream_index, was_beginning = b"", 0, True
    while len(buffer := buffer + file.read(max(_MAX_PAGE_BYTES - len(buffer), 0))) >= _HEADER_BYTES:
        if start := buffer.find(CAPTURE_PATTERN):
            buffer = buffer[start if start > 0 else -len(CAPTURE_PATTERN) :]
            continue
        body_start = _HEADER_BYTES + buffer[_HEADER_BYTES - 1]
        size = body_start + sum(buffer[_HEADER_BYTES:body_start])
        # The first pages of multiplexed tracks are consecutive, and belong to one chained stream.
        is_beginning = bool(buffer[len(CAPTURE_PATTERN)] & _BEGINNING_OF_STREAM)
        stream_index += is_beginning and not was_beginning
        was_beginning = is_beginning
        # A truncated page is dropped, so that it does not consume the start of the next page.
        if not buffer.startswith(CAPTURE_PATTERN, size) and (start := buffer.find(CAPTURE_PATTERN, 1, size)) > 0:
            buffer = buffer[start:]
            continue
        yield stream_index, buffer[:size]
        buffer = buffer[size:]
