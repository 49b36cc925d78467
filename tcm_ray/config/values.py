"""Settings as people type them, to checked values and back."""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from tcm_ray.config.sections import SETTING_NAMES, Settings, StageConfig
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io.documents import explain, parse_json
from tcm_ray.method import objectives

_TYPES = {field.name: str(field.type) for field in dataclasses.fields(StageConfig)}
_LISTS = {name for name, kind in _TYPES.items() if "tuple[" in kind}
_WHOLE = {name for name, kind in _TYPES.items() if "[int," in kind}
_TEXTS = {name for name, kind in _TYPES.items() if re.search(r"\bstr\b", kind)}
_NOTHING = ("", "~", "null", "none")
_MAX_ARGUMENT_BYTES = 1 << 16


@functools.cache
def _adapter() -> TypeAdapter[StageConfig]:
    return TypeAdapter(StageConfig)


def validated(settings: Settings) -> StageConfig:
    """A config whose settings are each valid alone."""
    try:
        return _adapter().validate_python(settings)
    except ValidationError as error:
        raise TcmError(explain(error)) from error


def changed(config: StageConfig, **changes: Any) -> StageConfig:
    """A copy with changes, checked one by one and together."""
    result = validated(vars(config) | changes)
    if conflict := result.conflict():
        raise TcmError(conflict)
    return result


def typed(settings: Mapping[str, Any]) -> Settings:
    """Checks the settings one by one, and gives each the type of its field."""
    read = {name: _as_typed(name, value) for name, value in settings.items()}
    return validated(read | {"stage": ""}).values(read)


def _as_typed(name: str, value: Any) -> Any:
    if name not in SETTING_NAMES:
        raise unknown("setting", name, [*SETTING_NAMES, *objectives.stages(), "preset", "sweep"])
    if name == "wandb":
        return _project(value)
    if name == "backbone_arguments":
        return _arguments(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in _NOTHING:
        return [] if name in _LISTS else None
    if name in _LISTS:
        return _items(name, text)
    return text if name in _TEXTS else number(name, text, name in _WHOLE)


def number(name: str, text: str, whole: bool) -> Any:
    """Reads 2e3 as a count, and refuses 10.000, which is ten in some countries and ten thousand in others."""
    if whole and re.fullmatch(r"\d{1,3}([.,]\d{3})+", text):
        raise TcmError(f"{name}: {text} could be read in two ways; write it without a separator")
    return float(text) if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", text) else text


def _items(name: str, text: str) -> list[str]:
    if name not in _WHOLE and "." not in text:
        for word in re.split(r",?\s+", text):
            if re.fullmatch(r"\d+,\d+", word):
                one = word.replace(",", ".")
                two = word.replace(",", ", ")
                raise TcmError(f"{name}: {word} could be one number or two; write {one} or [{two}]")
    return text.replace(",", " ").split()


def _project(value: Any) -> Any:
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "y", "1"):
        raise TcmError(f"wandb: takes the name of a project, not {value}")
    return None if word in (*_NOTHING, "false", "no", "off", "n", "0", "disabled") else value


def _arguments(value: Any) -> str:
    """As JSON text, so that a config stays hashable."""
    if isinstance(value, str):
        value = parse_json(value.encode() or b"{}", "backbone_arguments", _MAX_ARGUMENT_BYTES)
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(value, dict):
            return json.dumps(value, sort_keys=True, allow_nan=False)
    raise TcmError("backbone_arguments: expected names with numbers, text or lists, which a generator can store")


def to_yaml(config: StageConfig, preset: str, leave_out: Iterable[str] = (), **sections: Settings) -> bytes:
    """A file that --config takes."""
    settings = _adapter().dump_python(config, mode="json", exclude={"stage", *leave_out})
    return yaml.safe_dump({"preset": preset} | settings | sections, sort_keys=False, default_flow_style=None).encode()
