"""The fields of the argument classes as named options, whose values come from text, YAML or Python."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, dataclass, fields
from numbers import Number
from os import PathLike
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from rf_prompt_peft.errors import InvalidArgumentError
from rf_prompt_peft.utils.yaml_io import read_yaml

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "an integer", float: "a number", list: "a list"}


@dataclass(frozen=True)
class Option:
    """A dataclass field, with the types (the members of its union) and the choices that it accepts."""

    field: Field
    types: tuple[Any, ...]
    choices: tuple[str, ...]

    @classmethod
    def from_field(cls, field: Field) -> "Option":
        members = get_args(field.type) if get_origin(field.type) in (Union, UnionType) else (field.type,)
        choices = get_args(members[0]) if get_origin(members[0]) is Literal else field.metadata.get("choices", ())
        return cls(field, tuple(get_origin(member) or member for member in members), tuple(choices))

    @property
    def parsed_type(self) -> type:
        """The type that text is converted to. A `dict` option takes text, which transformers parses as JSON."""
        return next((member for member in (str, bool, int, float, list) if member in self.types), str)

    def convert(self, value: Any) -> Any:
        """Return `value` in the option's type, or raise `InvalidArgumentError`."""
        if type(value) in self.types and not self.choices:
            return value
        if Any in self.types and not isinstance(value, Number | PathLike):
            return value
        if isinstance(value, str | Number | PathLike):
            with contextlib.suppress(ValueError, KeyError):
                return self._parse_scalar(value)
        expected = _TYPE_DESCRIPTIONS.get(self.parsed_type, "a string")
        expected = f"one of {', '.join(self.choices)}" if self.choices else expected
        raise InvalidArgumentError(f"`{self.field.name}` is {value!r}; it must be {expected}.")

    def _parse_scalar(self, value: Any) -> Any:
        # Converting through text rejects `true` and 2.5 as integers. YAML reads the string `no` as false.
        text = ("true" if value else "no") if isinstance(value, bool) else value
        text = text if isinstance(text, str) else str(text)
        if self.choices and text not in self.choices:
            raise ValueError(text)
        if self.parsed_type is bool:
            return _BOOLEANS[text.lower()]
        if self.parsed_type is list:
            return [text]
        return text if self.parsed_type is str else self.parsed_type(text)


def get_options(classes: Iterable[type]) -> dict[str, Option]:
    """Return the options of the dataclasses, by name."""
    return {field.name: Option.from_field(field) for cls in classes for field in fields(cls) if field.init}


def build_arguments(classes: Sequence[type], options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return one instance of each dataclass, from typed or string values by option name. `None` means the default.

    Raises:
        InvalidArgumentError: A name is unknown, or a value has the wrong type or is out of range.
    """
    known = get_options(classes)
    if unknown := sorted(set(options) - set(known)):
        raise InvalidArgumentError(f"There are unknown options: {', '.join(unknown)}. See `rf-prompt train --help`.")
    values = {name: known[name].convert(value) for name, value in options.items() if value is not None}
    return tuple(cls(**{name: values[name] for name in get_options([cls]) if name in values}) for cls in classes)


def read_config(path: str) -> dict[str, Any]:
    """Return the options in a YAML file, with normalized names and without empty values."""
    options = read_yaml(Path(path)) or {}
    if not isinstance(options, dict):
        raise InvalidArgumentError(f"{path} is not a mapping. Write one option per line, like `learning_rate: 1e-3`.")
    given = {name: value for name, value in options.items() if value is not None}
    return {str(name).strip().lstrip("-").replace("-", "_").lower(): value for name, value in given.items()}
