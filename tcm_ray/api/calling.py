"""What every function of the API does around its work."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tcm_ray.config.sections import field_names
from tcm_ray.errors import TcmError, describe, unknown
from tcm_ray.io import console
from tcm_ray.io.documents import explain


def checked[T](kind: type[T], settings: dict[str, Any]) -> T:
    """Makes a dataclass from keyword arguments, checked against its annotations."""
    for name in settings.keys() - field_names(kind):
        raise unknown("setting", name, field_names(kind))
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        raise TcmError(explain(error)) from error


@contextlib.contextmanager
def kept_environment() -> Iterator[None]:
    """Puts back the variables that Ray needs set, and those that other libraries set for themselves."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def call(progress: bool) -> Iterator[None]:
    """Shows progress if asked, and turns the system's errors into `TcmError`."""
    try:
        with kept_environment(), console.shown(progress):
            yield
    except OSError as error:
        raise TcmError(describe(error)) from error
