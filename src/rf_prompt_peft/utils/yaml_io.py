"""The reader of the YAML files that users write: option files and studies."""

from pathlib import Path
from typing import Any

import yaml

from rf_prompt_peft.errors import InvalidArgumentError


def read_yaml(path: Path) -> Any:
    """Parse a YAML file. Mapping keys stay strings, and a duplicate key is an error."""
    try:
        return yaml.load(path.read_bytes(), _StringKeyLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InvalidArgumentError(
            f"{path} is not valid YAML ({' '.join(str(error).split())}). Correct it."
        ) from error


class _StringKeyLoader(yaml.SafeLoader):
    """Plain YAML would convert the key `no` to false and `1.10` to a number, and keep the last duplicate."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen_keys = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the name {key.value}")
                seen_keys.add(key.value)
                key.tag = self.DEFAULT_SCALAR_TAG
        return node
