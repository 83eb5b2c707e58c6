"""The tasks that a detector has learned. It holds task names and aggregate metrics, and no per-clip data."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from rf_prompt_peft.errors import check_format_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class LearnedTask:
    """One task. The field names are keys of `history.json`; an imported detector's tasks have only a name."""

    name: str
    # The 1-based number of the task whose expert initialized this task's expert.
    parent: int | None = None
    dev_eer: float | None = None
    # d' of the dev split's scores.
    separation: float | None = None
    # The eval EER on each task up to this one, measured after it, where eval clips were available.
    eers: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class History:
    method: str | None = None
    tasks: list[LearnedTask] = field(default_factory=list)

    @classmethod
    def from_json(cls, text: bytes, source: object) -> Self:
        content = json.loads(text)
        check_format_version(source, content["format_version"], FORMAT_VERSION)
        return cls(content["method"], [LearnedTask(**task) for task in content["tasks"]])

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"
