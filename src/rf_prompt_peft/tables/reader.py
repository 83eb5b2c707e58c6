"""The reader of manifests, pools, keys and score files. It detects the encoding, the separator and the header."""

import csv
import gzip
import io
import logging
import zipfile
import zlib
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path
from statistics import multimode
from typing import NamedTuple

import pandas as pd
from bs4 import UnicodeDammit

from rf_prompt_peft.errors import DatasetError
from rf_prompt_peft.tables.columns import COLUMN_ALIASES, PARSERS, Layouts, is_valid_value, normalize_name
from rf_prompt_peft.tables.quotes import escape_stray_quotes
from rf_prompt_peft.tables.writer import FORMULA_PREFIX
from rf_prompt_peft.utils.error_collector import MAX_EXAMPLES, ErrorCollector

logger = logging.getLogger(__name__)

MAX_BYTES = 500_000_000
MAX_CELLS = 50_000_000
MAX_LINE_LENGTH = 1_000_000
_HEAD_LINE_COUNT = 50
_WHITESPACE = r"\s+"
_SEPARATORS = ("\t", ";", "|", _WHITESPACE, ",")
_HEADERS = {name: list(map(normalize_name, aliases)) for name, aliases in COLUMN_ALIASES.items()}
_KNOWN_HEADERS = frozenset(chain(*_HEADERS.values()))

ReadablePath = Path | zipfile.Path


class _Dialect(NamedTuple):
    first_line: int
    separator: str
    field_count: int
    column_indices: dict[str, int]
    has_header: bool

    def is_row(self, line: str) -> bool:
        """Return whether `line` has all fields and a valid label or score, with or without interpreting quotes."""
        literal_fields = line.split(None if self.separator == _WHITESPACE else self.separator)
        return any(
            len(fields) >= self.field_count and is_valid_value(name, fields[index].strip(' "'))
            for fields in (literal_fields, _split_fields(line, self.separator))
            for name, index in self.column_indices.items()
        )


def read_table(
    path: ReadablePath,
    errors: ErrorCollector,
    required: Sequence[str],
    optional: Sequence[str] = (),
    layouts: Layouts | None = None,
) -> pd.DataFrame:
    """Read the named columns of `COLUMN_ALIASES`, indexed by line number. An absent optional column is omitted.

    Rows with an invalid cell are dropped and added to `errors`. `layouts` lists the accepted headerless formats.
    """
    text = _read_text(path)
    _check_line_lengths(path, text)
    head = text[: _HEAD_LINE_COUNT * (MAX_LINE_LENGTH + 1)].split("\n", _HEAD_LINE_COUNT)[:_HEAD_LINE_COUNT]
    columns = [*required, *optional]
    dialect = _detect_header(path, head, required, columns) or _detect_layout(path, head, layouts or {}, columns)
    if dialect is None:
        raise DatasetError(_describe_missing_columns(path, head, required))
    if dialect.has_header and any(map(dialect.is_row, head[: dialect.first_line])):
        logger.warning("%s: skipped the rows above the header on line %d.", path, dialect.first_line + 1)
    table = _read_cells(path, text, dialect, errors)

    if not text.isascii():
        # Composed and decomposed accents are equivalent in names, but a file system may distinguish them in paths.
        names = table.columns.difference(["path", "file"])
        table = table.assign(**{name: table[name].str.normalize("NFC") for name in names})

    parsers = {name: PARSERS[name] for name in table if name in PARSERS}
    for name, (parse_cells, _, remedy) in parsers.items():
        values = parse_cells(table[name])
        invalid_cells = [f"line {line} has {cell[:60]!r}" for line, cell in table[name][values.isna()].items()]
        errors.add(f"{path}: rows with an invalid {COLUMN_ALIASES[name][0]}", invalid_cells, remedy)
        table[name] = values
    return table.dropna(subset=list(parsers)).astype({name: dtype for name, (_, dtype, _) in parsers.items()})


def _read_text(path: ReadablePath) -> str:
    try:
        with path.open("rb") as file:
            content = (gzip.open(file) if path.name.endswith(".gz") else file).read(MAX_BYTES + 1)  # noqa: SIM115
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise DatasetError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except RuntimeError as error:
        # The zip file is encrypted, or uses an unsupported compression method.
        raise DatasetError(f"Cannot read {path}: {error}. Extract the archive, and pass the directory.") from error
    if len(content) > MAX_BYTES:
        raise DatasetError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Remove columns or split it.")
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup
    if not text or text.isspace():
        raise DatasetError(f"{path} is empty.")
    if "\0" in text:
        is_archive = content.startswith(b"PK\3\4") or content.startswith(b"ustar", 257)
        remedy = "It is an archive or a workbook: extract it, or save" if is_archive else "Save"
        raise DatasetError(f"{path} is not a text table. {remedy} it as CSV in UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_line_lengths(path: ReadablePath, text: str) -> None:
    """Reject overlong lines: pandas tokenizes a line before it counts the fields, using many times its size."""
    start = 0
    while len(text) - start > MAX_LINE_LENGTH:
        if (end := text.rfind("\n", start, start + MAX_LINE_LENGTH + 1)) < 0:
            line_number = text.count("\n", 0, start) + 1
            raise DatasetError(
                f"{path}, line {line_number}: longer than the limit of {MAX_LINE_LENGTH:,} characters. "
                "Put each row on its own line."
            )
        start = end + 1


def _split_fields(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()]
    if separator != _WHITESPACE:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    fields = line.split()
    # The separator is the comma in "a, 0.5", and the space in "a 0,5".
    return [line] if any(field.endswith(",") for field in fields) else fields


def _split_headers(line: str, separator: str) -> list[str]:
    return [normalize_name(field).lstrip("#") for field in _split_fields(line, separator)]


def _describe_missing_columns(path: ReadablePath, head: list[str], required: Sequence[str]) -> str:
    """Return the error message about the line of `head` that has the most known headers."""
    candidates = [(line, _split_headers(line, separator)) for line, separator in product(head, _SEPARATORS)]
    line, fields = max(candidates, key=lambda pair: (len(_KNOWN_HEADERS.intersection(pair[1])), bool(pair[0].strip())))
    missing = [name for name in required if set(fields).isdisjoint(_HEADERS[name])] or ["utt_id", "path"]
    names = " or ".join(COLUMN_ALIASES[name][0] for name in missing)
    return f"{path} has no {names} column: found {line[:200]!r} as its header. Add or rename the column."


def _detect_header(
    path: ReadablePath, head: list[str], required: Sequence[str], columns: Sequence[str]
) -> _Dialect | None:
    for (line_index, line), separator in product(enumerate(head), _SEPARATORS):
        fields = _split_headers(line, separator)
        # A title such as "Score per file" is not a header, so whitespace-separated fields must all be known.
        if len(fields) < 2 or (separator == _WHITESPACE and not _KNOWN_HEADERS.issuperset(fields)):
            continue
        headers = {name: next((alias for alias in _HEADERS[name] if alias in fields), None) for name in columns}
        indices = {name: fields.index(header) for name, header in headers.items() if header}
        if len(indices) > 1 and indices.keys() >= set(required):
            if duplicates := [header for header in headers.values() if header and fields.count(header) > 1]:
                raise DatasetError(f"{path}, line {line_index + 1}: two columns are named {duplicates[0]}. Keep one.")
            return _Dialect(line_index, separator, len(fields), indices, has_header=True)
    return None


def _detect_layout(path: ReadablePath, head: list[str], layouts: Layouts, columns: Sequence[str]) -> _Dialect | None:
    for separator in _SEPARATORS:
        field_counts = [sum(bool(field.strip()) for field in _split_fields(line, separator)) for line in head]
        field_count = max(multimode(filter(None, field_counts)), default=0)
        if field_count in layouts:
            start = field_counts.index(field_count)
            indices = {name: index for index, name in enumerate(layouts[field_count].split()) if name in columns}
            dialect = _Dialect(start, separator, len(_split_fields(head[start], separator)), indices, has_header=False)
            if _KNOWN_HEADERS.intersection(_split_headers(head[start], separator)) and not dialect.is_row(head[start]):
                return None  # The line is a header that lacks a required column.
            if title := " ".join(head[:start]).strip():
                logger.warning("%s: skipped %r as a title; the data starts at line %d.", path, title[:200], start + 1)
            return dialect
    return None


def _read_cells(path: ReadablePath, text: str, dialect: _Dialect, errors: ErrorCollector) -> pd.DataFrame:
    if text.count("\n") * dialect.field_count > MAX_CELLS:
        raise DatasetError(f"{path} has more than the limit of {MAX_CELLS:,} cells. Remove columns or split it.")
    # Title lines are blanked, not removed, so that the parser's line numbers match the file's.
    body = "\n" * dialect.first_line + text.split("\n", dialect.first_line)[-1]
    if '"' in body:
        separators = " \t" if dialect.separator == _WHITESPACE else dialect.separator
        body, line_numbers = escape_stray_quotes(body, separators, dialect.is_row)
        if line_numbers:
            examples = ", ".join(f"line {number}" for number in line_numbers[:MAX_EXAMPLES])
            logger.warning("%s: read stray quotes as text (%d): %s.", path, len(line_numbers), examples)
    try:
        cells = pd.read_csv(
            io.BytesIO(body.encode()),
            sep=dialect.separator,
            names=range(dialect.field_count + 1),
            dtype="str",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise DatasetError(f"{path}: {str(error).strip()}. Check the separators and quotes there.") from error
    cells.index += 1
    if '"' in body:
        line_breaks = cells.apply(lambda column: column.str.count("\n")).sum(axis=1)
        cells.index += (line_breaks.cumsum() - line_breaks).to_numpy()

    table = pd.DataFrame({name: cells[index].str.strip() for name, index in dialect.column_indices.items()})
    is_data = table.ne("").any(axis=1)
    if dialect.has_header:
        # Concatenated files repeat their header.
        is_data &= table.ne(table.iloc[dialect.first_line]).any(axis=1)
    has_extra_field = cells[dialect.field_count].str.strip() != ""
    lines = [f"line {line}" for line in cells.index[has_extra_field]]
    errors.add(f"{path}: rows with more than {dialect.field_count} fields", lines, "Quote cells with a separator.")
    table = table[is_data & ~has_extra_field]
    if "'" in body:
        table = table.apply(lambda column: column.str.replace(f"^'{FORMULA_PREFIX}", r"\1", regex=True))
    return table
