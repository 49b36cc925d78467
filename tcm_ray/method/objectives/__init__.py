"""What a stage trains for. Each module here defines one objective, and is found by being here."""

import importlib
import pkgutil

from tcm_ray.method.objectives.base import OBJECTIVES, Objective

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def of_stage(stage: str, settings: object = None) -> type[Objective]:
    """The stage's objective: a variant whose switch is on in the settings, or else the usual one."""
    kinds = [kind for kind in OBJECTIVES if kind.stage == stage]
    chosen = [kind for kind in kinds if kind.switch and getattr(settings, kind.switch, False)]
    return (chosen or [kind for kind in kinds if not kind.switch])[-1]


def chain(stage: str) -> list[str]:
    """The stages that lead to this one, in order, and then itself."""
    previous = of_stage(stage).follows
    return [*(chain(previous) if previous else []), stage]


def stages() -> list[str]:
    """Every stage's name, earlier ones first."""
    return sorted({kind.stage for kind in OBJECTIVES}, key=lambda stage: (len(chain(stage)), stage))
