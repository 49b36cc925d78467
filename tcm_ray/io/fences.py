"""Checks that `storage` makes before it changes anything below a folder, so that only the lease's holder writes."""

import contextlib
from collections.abc import Callable, Iterator

Guard = Callable[[], None]  # raises if this job may no longer write

_guards: dict[str, Guard] = {}


def guard(location: str) -> Guard | None:
    """The check for this location, if it lies behind a fence."""
    return next((found for folder, found in list(_guards.items()) if location.startswith(f"{folder}/")), None)


def check(location: str) -> None:
    """Raises if this job may no longer write here."""
    if found := guard(location):
        found()


@contextlib.contextmanager
def around(folder: str, check: Guard) -> Iterator[None]:
    """Puts a fence around a folder, for this process."""
    _guards[folder] = check
    try:
        yield
    finally:
        del _guards[folder]


def current() -> dict[str, Guard]:
    """This process's fences, for a worker to `adopt`."""
    return dict(_guards)


def adopt(guards: dict[str, Guard]) -> None:
    """Takes a driver's fences, for the rest of a worker's life."""
    _guards.update(guards)
