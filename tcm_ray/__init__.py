"""Truncated Consistency Models: one-step image generators, trained and served on Ray."""

from typing import TYPE_CHECKING, Any

from tcm_ray.errors import TcmError

if TYPE_CHECKING:
    from tcm_ray.models.generator import Generator

__all__ = ["Generator", "TcmError"]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `tcm --help` should not pay.
    if name == "Generator":
        from tcm_ray.models.generator import Generator

        return Generator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
