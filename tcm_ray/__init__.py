"""Truncated Consistency Models: one-step image generators, trained and served on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from tcm_ray.errors import TcmError

if TYPE_CHECKING:
    from tcm_ray.api.converting import export, import_model
    from tcm_ray.api.evaluating import evaluate
    from tcm_ray.api.preparing import prepare
    from tcm_ray.api.serving import serve
    from tcm_ray.api.sweeping import SweepResult, sweep
    from tcm_ray.api.training import TrainResult, train
    from tcm_ray.config.config import Config
    from tcm_ray.models.generator import Generator
    from tcm_ray.models.registry import register_backbone

__all__ = [
    "Config",
    "Generator",
    "SweepResult",
    "TcmError",
    "TrainResult",
    "evaluate",
    "export",
    "import_model",
    "prepare",
    "register_backbone",
    "serve",
    "sweep",
    "train",
]

# Importing torch takes seconds, which `tcm --help` should not pay.
_MODULES = {
    "Config": "config.config",
    "Generator": "models.generator",
    "SweepResult": "api.sweeping",
    "TrainResult": "api.training",
    "evaluate": "api.evaluating",
    "export": "api.converting",
    "import_model": "api.converting",
    "prepare": "api.preparing",
    "register_backbone": "models.registry",
    "serve": "api.serving",
    "sweep": "api.sweeping",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
