"""Generate docs/api.md from docstrings and the help texts of dataclass options. Usage: make docs"""

import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

OUTPUT_PATH = Path(__file__).with_name("api.md")
PACKAGE = "rf_prompt_peft"
# Public names that no package's `__all__` exports, by module.
ADDITIONAL_NAMES = {
    "adapter.scoring": ["CalibratedScorer"],
    "adapter.speed": ["speed_up"],
    "backbone.front_end": ["model_inputs"],
    "conversion.onnx": ["export_onnx"],
    "detection.detector": ["WindowScorer"],
    "detection.timeline": ["draw_timeline"],
    "metrics.eer": ["EER"],
}
# Packages whose `__all__` serves only other packages of the library.
INTERNAL_PACKAGES = {"memory", "runs"}
# Methods that torch or transformers define and document.
FRAMEWORK_METHODS = {"forward", "train"}
SECTION_TITLES = {"parameters": "Args", "attributes": "Attributes", "returns": "Returns", "yields": "Yields"}
HEADER = """# API reference

`make docs` generates this page from the docstrings. [Architecture](architecture.md#errors) lists the exceptions."""

Definition = griffe.Class | griffe.Function


def find_public_definitions() -> dict[str, dict[str, Definition]]:
    """Return the public classes, methods and functions by import module and name."""
    package = griffe.load(
        PACKAGE,
        search_paths=[OUTPUT_PATH.parents[1] / "src"],
        docstring_parser="google",
        docstring_options={"warnings": False, "returns_multiple_items": False, "returns_named_value": False},
    )
    subpackages = [package[name] for name in sorted(package.modules.keys() - INTERNAL_PACKAGES)]
    exports = [(module, module.exports or []) for module in (package, *subpackages)]
    exports += [(package[path], names) for path, names in ADDITIONAL_NAMES.items()]
    definitions: dict[str, dict[str, Definition]] = {}
    seen_paths = set()
    for module, names in exports:
        for name in names:
            member = module[name].final_target if module[name].is_alias else module[name]
            if not member.is_attribute and member.path not in seen_paths:
                seen_paths.add(member.path)
                members = {name: member} | {f"{name}.{method.name}": method for method in find_methods(member)}
                definitions.setdefault(module.path, {}).update(members)
    return dict(sorted(definitions.items()))


def find_methods(definition: Definition) -> Iterator[griffe.Function]:
    """Yield a class's public methods that have a docstring. An override is documented in its base class."""
    if definition.is_class:
        inherited_names = FRAMEWORK_METHODS | {name for base in definition.mro() for name in base.members}
        for name, method in definition.functions.items():
            if method.docstring and not name.startswith("_") and name not in inherited_names:
                yield method


def get_parameters(definition: Definition) -> list[griffe.Parameter]:
    return [parameter for parameter in definition.parameters if parameter.name not in ("self", "cls")]


def get_options(definition: Definition) -> dict[str, tuple[str, str]]:
    """Return the default and the help text of each field that `option` or `switch` defines."""
    options = {}
    for name, attribute in definition.attributes.items():
        if isinstance(attribute.value, griffe.ExprCall) and str(attribute.value.function) in ("option", "switch"):
            # The class is imported, because a default or a help text can be computed.
            field = pkgutil.resolve_name(definition.path).__dataclass_fields__[name]
            options[name] = (repr(field.default), field.metadata["help"])
    return options


def format_signature(name: str, definition: Definition) -> str:
    arguments = []
    for parameter in get_parameters(definition):
        prefix = {"var_positional": "*", "var_keyword": "**"}.get(parameter.kind.name, "")
        if parameter.kind.name == "keyword_only" and not any(text.startswith("*") for text in arguments):
            arguments.append("*")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default and not prefix else ""
        arguments.append(f"{prefix}{parameter.name}{annotation}{default}")
    returns = f" -> {definition.returns}" if definition.is_function and definition.returns else ""
    signature = f"{name}({', '.join(arguments)}){returns}"
    if len(signature) > 100:
        signature = f"{name}(\n" + "".join(f"    {text},\n" for text in arguments) + f"){returns}"
    return f"```python\n{signature}\n```"


def format_section(section: griffe.DocstringSection) -> str:
    if section.kind.value == "text":
        return section.value
    lines = [f"**{SECTION_TITLES.get(section.kind.value, section.kind.value.title())}**", ""]
    for item in section.value:
        label = item.annotation if section.kind.value == "raises" else item.name
        lines.append("- " + (f"`{label}`: " if label else "") + re.sub(r"\s+", " ", item.description))
    return "\n".join(lines)


def format_definition(name: str, definition: Definition) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} `{name}`"
    options = get_options(definition)
    if definition.is_class and definition.bases:
        yield "Bases: " + ", ".join(f"`{base}`" for base in definition.bases)
    if not options and (definition.is_function or "__init__" in definition.members):
        yield format_signature(name, definition)
    yield from map(format_section, definition.docstring.parsed if definition.docstring else [])
    if options:
        rows = [f"| `{field}` | `{default}` | {text} |" for field, (default, text) in options.items()]
        yield "\n".join(["| Option | Default | Description |", "|---|---|---|", *rows])


def render_reference() -> str:
    blocks = [HEADER]
    for module_path, definitions in find_public_definitions().items():
        blocks.append(f"## `{module_path}`")
        for name, definition in definitions.items():
            blocks.extend(format_definition(name, definition))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
