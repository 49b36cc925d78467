"""Flags from a dataclass, checked against its annotations."""

import dataclasses
from typing import Any

import tyro
from pydantic import TypeAdapter, ValidationError

from tcm_ray.config.sections import field_names
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io.documents import explain


def parse[T](options: type[T], command: str, arguments: list[str], default: T | None = None) -> T:
    """Parses a command's arguments, or ends with its help or an error."""
    kind: Any = options
    parsed, left_over = tyro.cli(
        kind,
        prog=f"tcm {command}",
        description=options.__doc__,
        args=arguments,
        default=default or tyro.MISSING_NONPROP,
        return_unknown_args=True,
    )
    if left_over:
        flags = (f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(kind))
        raise unknown("option", left_over[0].partition("=")[0], flags)
    try:
        return TypeAdapter(options).validate_python(vars(parsed))
    except ValidationError as error:
        raise TcmError(explain(error)) from error


def keywords(options: object, settings: type) -> dict[str, Any]:
    """The options that are keyword arguments of the API."""
    return {name: getattr(options, name) for name in field_names(settings)}
