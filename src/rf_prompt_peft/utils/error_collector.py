"""Aggregation of an input's validation errors into one exception, so that all can be fixed at once."""

from collections.abc import Collection
from itertools import islice
from types import TracebackType
from typing import Self

from rf_prompt_peft.errors import DatasetError, RFPromptError

MAX_EXAMPLES = 5


class ErrorCollector:
    """Collects error messages inside a `with` block, and raises them as one `DatasetError` on exit."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.hint = ""

    def add(self, description: str, cases: Collection[str], remedy: str, max_examples: int = MAX_EXAMPLES) -> None:
        """Record an error with the count of `cases` and the first `max_examples` of them, unless there are none."""
        if len(cases):
            examples = ", ".join(islice(cases, max_examples)) + (", ..." if len(cases) > max_examples else "")
            self.messages.append(f"{description} ({len(cases):,}): {examples}. {remedy}")

    def raise_if_any(self) -> None:
        messages, self.messages = self.messages, []
        if messages:
            report = "\n- ".join([f"{len(messages)} errors:", *messages]) if len(messages) > 1 else messages[0]
            raise DatasetError(f"{report}\n{self.hint}".rstrip())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.raise_if_any()
        elif isinstance(error, RFPromptError) and self.messages:
            self.messages.append(str(error))
            self.raise_if_any()
