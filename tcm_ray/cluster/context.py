"""What a process that Ray starts needs from its driver: registered backbones, and the fences around the run."""

import functools
from collections.abc import Callable

from ray import cloudpickle

from tcm_ray.io import fences
from tcm_ray.models import registry


def capture() -> Callable[[], None]:
    """A function to call once in the other process."""
    return functools.partial(_install, registry.installer(cloudpickle), fences.current())


def _install(backbones: Callable[[], None], guards: dict[str, fences.Guard]) -> None:
    backbones()
    fences.adopt(guards)
