"""Streaming writers of `Result` objects as a text table, CSV or JSON."""

import json
from dataclasses import replace
from typing import TextIO

import pandas as pd

from rf_prompt_peft.detection.result import Result
from rf_prompt_peft.tables.writer import format_csv
from rf_prompt_peft.utils.text import escape_control_characters

_MAX_SEGMENTS_SHOWN = 3
_NUMERIC_COLUMNS = dict.fromkeys(("fake_probability", "score", "seconds", "lost_seconds"), float)


class Writer:
    def __init__(self, file: TextIO) -> None:
        self.file, self.row_count = file, 0

    def write(self, result: Result) -> None:
        # A file's or a generator's name need not be valid text, nor fit the terminal's encoding.
        encoding = self.file.encoding or "utf-8"
        path, reason, generator = (
            text and text.encode(encoding, "backslashreplace").decode(encoding)
            for text in (result.path, result.reason, result.closest_generator)
        )
        result = replace(result, path=path or "", reason=reason, closest_generator=generator)
        self.file.write(self.format_result(result))
        self.file.flush()
        self.row_count += 1

    def format_result(self, result: Result) -> str:
        raise NotImplementedError

    def close(self) -> None:
        pass


class TableWriter(Writer):
    _ROW = "{:<10} {:>7} {:>22} {:>8}  {}\n"

    def format_result(self, result: Result) -> str:
        header = (
            ""
            if self.row_count
            else self._ROW.format("verdict", "P(fake)", "score (higher is real)", "length", "path")
        )
        if result.score is None:
            return header + self._ROW.format(result.verdict, "-", "-", "-", escape_control_characters(result.path))
        values = f"{result.fake_probability:.1%}", f"{result.score:+.2f}", _format_time(result.seconds or 0)
        return header + self._ROW.format(result.verdict, *values, escape_control_characters(_format_details(result)))


class CsvWriter(Writer):
    def format_result(self, result: Result) -> str:
        suspect = " ".join(f"{segment.start:.2f}-{segment.end:.2f}" for segment in result.suspect)
        texts = {
            "suspect": suspect,
            "reason": result.reason or "",
            "closest_generator": result.closest_generator or "",
        }
        row = result.to_dict() | texts
        return format_csv(pd.DataFrame([row]).astype(_NUMERIC_COLUMNS), header=not self.row_count)


class JsonWriter(Writer):
    """One array, with a result on each line."""

    def format_result(self, result: Result) -> str:
        return ("," if self.row_count else "[") + json.dumps(result.to_dict()) + "\n"

    def close(self) -> None:
        self.file.write("]\n" if self.row_count else "[]\n")


WRITERS: dict[str, type[Writer]] = {"table": TableWriter, "csv": CsvWriter, "json": JsonWriter}


def _format_details(result: Result) -> str:
    notes = [
        result.channel and f"channel {result.channel}",
        len(result.windows) > 1 and result.suspect and _format_suspect_segments(result),
        result.closest_generator and f"closest generator: {result.closest_generator}",
        result.lost_seconds and f"{result.lost_seconds:.2f} s lost to corrupt packets",
    ]
    return f"{result.path}  ({'; '.join(str(note) for note in notes if note)})" if any(notes) else result.path


def _format_suspect_segments(result: Result) -> str:
    strongest = sorted(result.suspect, key=lambda s: s.score * (s.end - s.start))[:_MAX_SEGMENTS_SHOWN]
    times = ", ".join(f"{_format_time(segment.start)}-{_format_time(segment.end)}" for segment in sorted(strongest))
    others = len(result.suspect) - len(strongest)
    return f"suspect: {times}{f' and {others} weaker' if others else ''}"


def _format_time(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}" if minutes >= 60 else f"{minutes}:{remainder:02}"
