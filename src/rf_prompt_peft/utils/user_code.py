"""References of the form `file.py:name` to a user's own method or transform."""

import runpy
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import xxhash

from rf_prompt_peft.errors import InvalidArgumentError


class CodeReference(NamedTuple):
    path: Path
    name: str

    @classmethod
    def parse(cls, text: str, kind: str, built_in_names: Iterable[str]) -> Self:
        """Parse `file.py:name`. `kind` and `built_in_names` are for the error message."""
        file_name, _, name = text.rpartition(":")
        if not file_name.endswith(".py"):
            raise InvalidArgumentError(
                f"There is no {kind} '{text}'. Choose from: {', '.join(built_in_names)}. Or pass file.py:name."
            )
        if not (path := Path(file_name).expanduser()).is_file():
            raise InvalidArgumentError(f"The {kind}'s file {file_name} does not exist. Check the path.")
        return cls(path, name)

    def __str__(self) -> str:
        """Omit the directory, so that the file may move."""
        return f"{self.path.name}:{self.name}"

    def compute_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.path.read_bytes())

    def load(self) -> Any:
        """Execute the file, and return the named object or `None`."""
        return runpy.run_path(str(self.path)).get(self.name)
