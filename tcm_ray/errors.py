"""Errors that a user can act on. The command line prints them as one line."""

import importlib.util


class TcmError(ValueError):
    """Bad input or a refused request; the message names the cause."""


class MissingError(TcmError):
    """A file or object is not there."""


class UnreachableError(TcmError):
    """Object storage did not answer. The data may be fine."""


class DivergedError(TcmError):
    """Training blew up, collapsed or stayed non-finite."""


class StoppedError(TcmError):
    """Training saved its state and stopped because it was asked to."""


def require(module: str, extra: str, purpose: str) -> None:
    """Refuses to go on without a module that one of the package's extras installs."""
    if importlib.util.find_spec(module) is None:
        raise TcmError(f"{purpose} needs {module}: pip install '.[{extra}]' in the checkout")
