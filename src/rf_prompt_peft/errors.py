"""The library's exceptions. A message names the file or value, the cause and the remedy.

A parameter name is written in backticks, and the command line displays it as the option of that name.
"""

import contextlib
from collections.abc import Iterator


class RFPromptError(ValueError):
    """The base class of all errors that invalid input or the environment can cause."""


class InvalidArgumentError(RFPromptError):
    """An argument, an option or a combination of them is invalid or unsupported."""


class InvalidAudioError(RFPromptError):
    """A recording cannot be decoded or scored. `verdict` is the short reason that a `Result` reports."""

    def __init__(self, message: str, verdict: str = "unreadable") -> None:
        super().__init__(message)
        self.verdict = verdict


class DatasetError(RFPromptError):
    """A dataset, table or score file is missing, malformed or inconsistent."""


class CheckpointError(RFPromptError):
    """A saved detector, backbone or run is missing, corrupt or incompatible."""


class FormatVersionError(RFPromptError):
    """Stored data was written by a later release."""


class HubError(RFPromptError):
    """A Hub request failed, or the target repository has conflicting content or visibility."""


class OutputError(RFPromptError):
    """An output path is locked, holds files that would be overwritten, or is on a full disk."""


class DivergenceError(RFPromptError):
    """Training produced a loss, weight or score that is not finite."""


def check_format_version(subject: object, version: float, max_version: int) -> None:
    """Raise `FormatVersionError` if `version` exceeds `max_version`."""
    if version > max_version:
        raise FormatVersionError(
            f"{subject} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade rf-prompt-peft."
        )


@contextlib.contextmanager
def add_error_context(subject: object) -> Iterator[None]:
    """Prefix the message of an `RFPromptError` raised in the block with `subject`, keeping its class."""
    try:
        yield
    except RFPromptError as error:
        error.args = (f"{subject}: {error}",)
        raise
