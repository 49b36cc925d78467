"""Errors that a user can act on. The command line prints them as one line."""

import difflib
import importlib.util
from collections.abc import Iterable


class TcmError(ValueError):
    """Bad input or a refused request; the message names the cause."""


class MissingError(TcmError):
    """A file or object is not there."""


class UnreachableError(TcmError):
    """Object storage did not answer. The data may be fine."""


class LeaseLostError(TcmError):
    """Another job has taken over the folder that this one was writing."""


class DivergedError(TcmError):
    """Training blew up, collapsed or stayed non-finite."""


class StoppedError(TcmError):
    """Training saved its state and stopped because it was asked to."""


def require(module: str, extra: str, purpose: str) -> None:
    """Refuses to go on without a module that one of the package's extras installs."""
    if importlib.util.find_spec(module) is None:
        raise TcmError(f"{purpose} needs {module}: pip install '.[{extra}]' in the checkout")


def unknown(kind: str, name: str, known: Iterable[str]) -> TcmError:
    """The error for a name that is not among the known ones, with the nearest of them."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"; did you mean {close[0]}?" if close else f"; there are {', '.join(known)}" if len(known) < 16 else ""
    return TcmError(f"unknown {kind} {name[:80]!r}{hint}")


def describe(error: BaseException) -> str:
    """Another library's error as one line."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
