"""Escaping of user-supplied text for terminals, Markdown and error messages."""

import re

# Markup, HTML, formulas, an underscore at a word boundary, and the punctuation of autolinks.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]{}<>|&$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def escape_control_characters(text: str) -> str:
    """Replace non-printable characters, such as terminal escape sequences, with backslash escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_markdown(text: str) -> str:
    """Return one line of Markdown that renders as `text`, with no markup, HTML, link or formula."""
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", escape_control_characters(text))


def get_first_line(error: Exception) -> str:
    """Return the first line of a library's error message, for quoting inside a sentence."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
