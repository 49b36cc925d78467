"""Backbones by name: those registered in this process, and those of the entry points `tcm_ray.backbones`."""

import functools
import pickle
import re
import sys
import sysconfig
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from tcm_ray.errors import TcmError, describe, unknown
from tcm_ray.models.spec import BACKBONE_NAME, BUILT_IN

Builder = Callable[..., Any]  # of size, channels, classes and any arguments; gives a torch.nn.Module
GROUP = "tcm_ray.backbones"
UNET2D = "unet2d"

_builders: dict[str, Builder] = {}
_received: dict[str, bytes | str] = {}


def register_backbone[B: Builder](name: str) -> Callable[[B], B]:
    """Makes a decorator that offers `build(size, channels, classes) -> torch.nn.Module` as the backbone `name`.

    The module's `forward(x, noise_label, labels)` returns a tensor like x. Without classes, `labels` is None.
    """
    if not isinstance(name, str) or not re.fullmatch(BACKBONE_NAME, name):
        raise TcmError('a backbone needs a name of letters, digits and dashes, as in @register_backbone("mine")')
    if name in (*BUILT_IN, UNET2D):
        raise TcmError(f"the backbone {name} comes with the package; choose another name")

    def register(builder: B) -> B:
        _builders[name] = builder  # a notebook's cell may run again
        return builder

    return register


def check(name: str) -> None:
    """Refuses a name that nothing has registered."""
    if name in (*BUILT_IN, UNET2D, *_builders, *_received):
        return
    installed = entry_points(group=GROUP).names
    if name not in installed:
        raise TcmError(
            f"{unknown('backbone', name, [*BUILT_IN, UNET2D, *_builders, *installed])}. Register it with "
            f"tcm_ray.register_backbone, or install the package that has it as an entry point of {GROUP}"
        )


def builder(name: str) -> Builder:
    """The function that builds a registered backbone."""
    check(name)
    if name == UNET2D:
        from tcm_ray.models.backbones.unet2d import UNet2D

        return UNet2D
    if name not in _builders:
        sent = _received.get(name)
        if isinstance(sent, str):
            raise TcmError(f"the backbone {name} cannot be sent to Ray's workers: {sent}")
        try:
            # What is unpickled here came from this job's own driver, and never from a file.
            _builders[name] = pickle.loads(sent) if sent else entry_points(group=GROUP)[name].load()
        except Exception as error:  # someone else's module can raise anything
            raise TcmError(f"the backbone {name} cannot be loaded: {describe(error)}") from error
    return _builders[name]


def installer(cloudpickle: Any) -> Callable[[], None]:
    """A function that gives another process this one's builders. One that cannot travel fails only if it is used."""
    return functools.partial(_receive, _received | {n: _packed(b, cloudpickle) for n, b in _builders.items()})


def _receive(builders: dict[str, bytes | str]) -> None:
    _received.update(builders)


def _packed(build: Builder, cloudpickle: Any) -> bytes | str:
    """A module that is not installed goes along, since other nodes do not have it."""
    module = sys.modules.get(getattr(build, "__module__", ""))
    file = getattr(module, "__file__", None)
    by_value = file and not file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")))
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(build)
    except Exception as error:  # as above
        return describe(error)
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
