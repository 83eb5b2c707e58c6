"""Dataclass fields that are also command-line options."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, **argparse_settings: Any) -> Any:
    """Return a field with a default value and a help text."""
    return field(default=default, metadata={"help": help, **argparse_settings})


def switch(help: str) -> Any:
    """Return a boolean field whose default, `None`, is resolved later. The bare command-line flag means true."""
    return option(None, help, nargs="?", const=True)
