"""Formatting of user-supplied names for display."""

import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import PureWindowsPath
from unicodedata import east_asian_width


def replace_invalid_characters(text: str) -> str:
    """Replace control characters, and the surrogates of a file name's undecodable bytes, with U+FFFD."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def truncate_label(name: str, max_width: int = 28) -> str:
    """Limit `name` to `max_width` Latin characters' width. The middle is removed: names usually differ at the ends."""
    name = replace_invalid_characters(name)
    widths = [2 if east_asian_width(character) in "WF" else 1 for character in name]
    if sum(widths) <= max_width:
        return name
    head, tail = (sum(width <= (max_width - 1) // 2 for width in accumulate(side)) for side in (widths, widths[::-1]))
    return f"{name[:head]}…{name[-tail:]}"


def number_names(names: Sequence[str]) -> list[str]:
    return [f"{number} {name}" for number, name in enumerate(names, 1)]


def strip_directories(value: str) -> str:
    """Reduce a path to its last component, because reports are shared. A possible Hub id is unchanged."""
    path = PureWindowsPath(value)  # Accepts both separators.
    return value if len(path.parts) < 2 or re.fullmatch(r"\w[\w.-]*/[\w.-]+", value) else f"…/{path.name}"
