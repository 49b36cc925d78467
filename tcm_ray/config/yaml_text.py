"""Reads a config file's YAML, leaving every value as text for its setting to interpret."""

from typing import Any

import yaml

from tcm_ray.errors import TcmError

MAX_BYTES = 1 << 16
_MAX_VALUES = 20_000  # once aliases are expanded


class _TextLoader(yaml.BaseLoader):
    """YAML 1.1 would take 1e-4 for a word and 010 for 8. `BaseLoader` does not, but knows no merge keys either."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.merged: list[Any] = []

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        inherited: dict[str, Any] = {}
        own = {}
        for key, value_node in node.value:
            name = str(key.value).strip().lstrip("-").replace("-", "_").lower()
            value = self.construct_object(value_node, deep=True)
            if name == "<<":
                for source in value if isinstance(value, list) else [value]:
                    if not isinstance(source, dict):
                        raise TcmError(f"<< must name a mapping (line {key.start_mark.line + 1})")
                    inherited = source | inherited
                    self.merged.append(source)
            elif name in own:
                raise TcmError(f"{name} is given twice (line {key.start_mark.line + 1})")
            else:
                own[name] = value
        return inherited | own


def load(text: bytes, known: set[str]) -> Any:
    """A top-level key that is not `known`, and only holds a mapping for others to merge, is left out."""
    if len(text) > MAX_BYTES:
        raise TcmError(f"larger than the limit of {MAX_BYTES >> 10} KB")
    try:
        loader = _TextLoader(text)
        content = loader.get_single_data()
    except (yaml.YAMLError, RecursionError) as error:
        raise TcmError(f"not valid YAML: {' '.join(str(error).split())[:300]}") from error
    values = [content]
    for value in values:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if len(values) > _MAX_VALUES:
            raise TcmError(f"holds more than the limit of {_MAX_VALUES:,} values")
    if not isinstance(content, dict):
        return content
    shared = [value for name, value in content.items() if name in known] + loader.merged
    return {name: value for name, value in content.items() if name in known or not _is_among(value, shared)}


def _is_among(value: Any, others: list[Any]) -> bool:
    return isinstance(value, dict) and any(value is other for other in others)
