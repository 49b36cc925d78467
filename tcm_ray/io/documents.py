"""Typed JSON documents in storage, and validation errors as one line."""

import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tcm_ray.errors import TcmError
from tcm_ray.io import storage

_MAX_BYTES = 64 << 20


class Record(BaseModel):
    """An immutable, validated value."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, source: str, /, **fields: Any) -> Self:
        """The record, or an error of one line that names where the fields came from."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise TcmError(f"{source}: {explain(error)}") from error

    def changed(self, **changes: Any) -> Self:
        return self.model_validate({**dict(self), **changes})


class Document(Record):
    """A record stored as a file, with the version of its format."""

    CURRENT_VERSION: ClassVar[int] = 1
    format_version: int = 1

    @model_validator(mode="before")
    @classmethod
    def _refuse_later_formats(cls, content: Any) -> Any:
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > cls.CURRENT_VERSION:
            raise ValueError(f"format version {version} is newer than this release reads; upgrade tcm-ray")
        # An older format is read through its fields' defaults, and is the current one from then on.
        is_older = isinstance(content, dict) and (version is None or isinstance(version, int))
        return content | {"format_version": cls.CURRENT_VERSION} if is_older else content

    @classmethod
    def read(cls, location: str) -> Self:
        content = parse_json(storage.read(location, length=_MAX_BYTES + 1), location, _MAX_BYTES)
        if not isinstance(content, dict):
            raise TcmError(f"{location}: expected a JSON object")
        return cls.checked(location, **content)

    def write(self, location: str) -> None:
        storage.write(location, self.encoded())

    def encoded(self) -> bytes:
        return _encoded(self.model_dump(mode="json"))


def parse_json(content: bytes, name: str, max_bytes: int) -> Any:
    """Parses JSON of a limited size. `name` says whose it is in an error."""
    if len(content) > max_bytes:
        raise TcmError(f"{name}: larger than the limit of {max_bytes >> 20} MB")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise TcmError(f"{name}: not valid JSON ({error})") from error


def write_json(location: str, content: Any) -> None:
    """Writes plain values as a JSON file."""
    storage.write(location, _encoded(content))


def _encoded(content: Any) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def explain(error: ValidationError) -> str:
    """The first fault that pydantic found, as one line."""
    first = error.errors()[0]
    field = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    if isinstance(first["input"], str | int | float):
        message += f", not {first['input']!r}"
    return f"{field}: {message}" if field else message
