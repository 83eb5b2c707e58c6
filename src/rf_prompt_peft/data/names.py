"""Parsing of protocol, class and split names, and the sort order of task names."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.tables.columns import CLASS_ALIASES, SPLIT_ALIASES, normalize_name

PROTOCOLS = ("protocol_1", "protocol_2", "protocol_3", "protocol_4", "rami")
DEFAULT_PROTOCOL = "rami"

# A normalized class name with an optional number and noun, as in `0_real`, `fakes` and `real_audio`.
_CLASS_NAME = re.compile(rf"[0-9]*({'|'.join(CLASS_ALIASES)})(?:generated)?(?:audio|speech|voice|clip|sample|wav)?s?")
_SPLIT_NAMES = SPLIT_ALIASES | {"testing": "eval"}

_Value = TypeVar("_Value")


def parse_protocol(name: str) -> str | None:
    """Return the canonical protocol name for a name, a number or one of the authors' directory names."""
    if name.lower() in PROTOCOLS:
        return name.lower()
    match = re.fullmatch(r"([1-5])|protocol_([1-5])(?:_\w+)?", name.lower())
    return PROTOCOLS[int(match[1] or match[2]) - 1] if match else None


def select_protocol(protocols: Mapping[str, _Value], name: str | None, dataset: str) -> _Value:
    """Return the entry of `protocols` for `name`, which defaults to `DEFAULT_PROTOCOL`."""
    name = str(name or DEFAULT_PROTOCOL)
    if (protocol := parse_protocol(name) or name) not in protocols:
        choices = ", ".join(protocols)
        raise InvalidArgumentError(f"{dataset} has no protocol {name!r}. Set `protocol` to one of: {choices}.")
    return protocols[protocol]


def reject_protocol(protocol: str | None, dataset: str) -> None:
    if protocol:
        raise InvalidArgumentError(f"{dataset} is one task sequence, with no protocols to choose. Omit `protocol`.")


def parse_class_name(name: str) -> int | None:
    """Return the label that a directory name or a class name stands for. A number alone is not a class name."""
    return CLASS_ALIASES[match[1]] if (match := _CLASS_NAME.fullmatch(normalize_name(name))) else None


def find_split(names: Iterable[str]) -> str | None:
    """Return the split that the first split name in `names` stands for, also in forms such as `test_set`."""
    return next(filter(None, (_SPLIT_NAMES.get(normalize_name(name).removesuffix("set")) for name in names)), None)


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts `task2` before `task10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
