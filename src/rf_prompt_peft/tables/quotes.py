"""Escaping of stray quotes, which would otherwise merge the following rows into one cell."""

import re
from collections.abc import Callable


def escape_stray_quotes(text: str, separators: str, is_row: Callable[[str], bool]) -> tuple[str, list[int]]:
    """Return `text` with each cell that starts with a stray quote properly quoted, and the line numbers of those.

    An opening quote is stray if it is never closed, or if its cell spans lines and either continues after the closing
    quote or joins two lines for which `is_row` is true. `separators` holds the characters that end a cell.
    """
    cell_character = f"[^{re.escape(separators)}\n]"
    quoted_cell = re.compile(f'(?<!{cell_character}) *+(?P<open>")(?:[^"]++|"")*+(?P<close>"?)({cell_character}*)')
    unquoted_cell = re.compile(f"{cell_character}*")

    def is_stray(match: re.Match[str]) -> bool:
        if not match["close"]:
            return True
        if "\n" not in match[0]:
            return False
        line_end = text.find("\n", match.end())
        lines = text[text.rfind("\n", 0, match.start()) + 1 : line_end if line_end >= 0 else None].split("\n")
        return bool(match[3].strip()) or sum(map(is_row, lines)) > 1

    parts, line_numbers, line_number, copied_end, offset = [], [], 1, 0, 0
    while match := quoted_cell.search(text, offset):
        offset = match.end()
        if is_stray(match) and (cell := unquoted_cell.match(text, match.start("open"))):
            line_number += text.count("\n", copied_end, cell.start())
            line_numbers.append(line_number)
            parts += [text[copied_end : cell.start()], '"', cell[0].replace('"', '""'), '"']
            copied_end = offset = cell.end()
    return "".join([*parts, text[copied_end:]]), line_numbers
