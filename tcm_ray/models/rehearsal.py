"""Tries a module of stock layers before training, and refuses by name whatever would silently go wrong."""

import contextlib
import random
from collections.abc import Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError, describe
from tcm_ray.models.backbone import Pass
from tcm_ray.models.dropout import Dropout
from tcm_ray.models.spec import RegisteredSpec
from tcm_ray.models.stock import StockBackbone
from tcm_ray.runtime.hardware import seeded

_ROWS = 3
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def rehearse(spec: RegisteredSpec, rate: float | None, up_to: int | None, precision: str) -> list[str]:
    """Runs a few rows through a new module on the CPU. Returns the names of the parameters that they did not reach."""
    try:
        with seeded(0), torch.enable_grad():
            return _Rehearsal(spec, rate, up_to).run(precision)
    except TcmError:
        raise
    except Exception as error:  # someone else's code can raise anything
        raise TcmError(f"the backbone {spec.kind} failed on {_ROWS} images: {describe(error)}") from error


def _random_state() -> tuple[object, ...]:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), np.random.get_state()[2]


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).norm() > 1e-3 * b.norm())


class _Rehearsal:
    def __init__(self, spec: RegisteredSpec, rate: float | None, up_to: int | None) -> None:
        self.network = StockBackbone(spec, 0)
        self.x = torch.randn(_ROWS, *spec.image_shape)
        self.noise_label = torch.rand(_ROWS)
        self.labels = torch.arange(_ROWS) % max(spec.classes, 1)
        self.dropout = Dropout(torch.randint(-(2**31), 2**31, (_ROWS, 2), dtype=torch.int32), rate, up_to)

    def run(self, precision: str) -> list[str]:
        self._check_layers()
        self._check_seeding()
        with torch.no_grad():
            for weight in self.network.trainable().values():  # a layer that starts at zero would hide those before it
                weight.add_(torch.randn_like(weight), alpha=0.01)
        buffers = {name: buffer.clone() for name, buffer in self.network.module.named_buffers()}
        with self._without_random_numbers():
            output = self._train(self.network, slice(None))
            output.sum().backward()
            self._train(self.network, slice(None), precision, passes=2).sum().backward()
        for name, buffer in self.network.module.named_buffers():
            if name not in buffers or not torch.equal(buffer, buffers[name]):
                self._refuse(f"a forward pass changes the buffer {name}, so the result would depend on the workers")
        with torch.no_grad():
            self._check_rows(output)
            self._check_stored(output)
        return [name for name, weight in self.network.trainable().items() if weight.grad is None]

    def _refuse(self, cause: str) -> NoReturn:
        raise TcmError(f"the backbone {self.network.spec.kind} cannot be trained: {cause}")

    def _train(self, network: StockBackbone, rows: slice, precision: str = "float32", passes: int = 1) -> Tensor:
        calls = [Pass(network, self.x[rows].clone(), self.noise_label[rows].clone()) for _ in range(passes)]
        dropout = self.dropout._replace(keys=self.dropout.keys[rows])
        return network.paired_forward(calls, self.labels[rows], dropout, precision)[0]

    def _check_layers(self) -> None:
        training = self.network.training_layers
        for name, layer in self.network.module.named_modules():
            if isinstance(layer, _BATCH_NORMS) and (layer in training or not layer.track_running_stats):
                self._refuse(
                    f"{name} is a {type(layer).__name__}, and batch norm in training mode mixes rows of different "
                    "noise levels; use GroupNorm, or have the builder call .eval() on that layer"
                )
        if self.dropout.rate and not any(isinstance(layer, _DROPOUTS) for layer in training):
            self._refuse(f"it has no dropout layer for dropout {self.dropout.rate:g} to act on; set dropout to 0")

    def _check_seeding(self) -> None:
        again = StockBackbone(self.network.spec, 0).tensors()
        for name, tensor in self.network.tensors().items():
            if not torch.equal(tensor, again[name]):
                self._refuse(f"{name} starts differently each time; draw it from torch's global generator")

    @contextlib.contextmanager
    def _without_random_numbers(self) -> Iterator[None]:
        """The two passes of a row would draw different ones, and so would a resumed run."""
        state = _random_state()
        names = {layer: name for name, layer in self.network.module.named_modules()}
        running: list[nn.Module] = []

        def check() -> None:
            if _random_state() != state:
                where = f"{names[running[-1]]} ({type(running[-1]).__name__})".strip() if running else "its gradient"
                self._refuse(f"{where} draws random numbers, which only torch's usual dropout layers may")

        def enter(layer: nn.Module, inputs: object) -> None:
            check()
            running.append(layer)

        def leave(layer: nn.Module, inputs: object, output: object) -> None:
            check()
            running.pop()

        with contextlib.ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave))
            yield
        check()

    def _check_rows(self, output: Tensor) -> None:
        if _differ(self._train(self.network, slice(1, None)), output[1:]):
            self._refuse("an image's result depends on the others in its batch, and so on the number of workers")

    def _check_stored(self, output: Tensor) -> None:
        loaded = StockBackbone(self.network.spec, 1).adopt(self.network.tensors(), "a copy")
        if _differ(self._train(loaded, slice(None)), output):
            loose = [
                f"{name}.{attribute}".lstrip(".")
                for name, layer in loaded.module.named_modules()
                for attribute, value in vars(layer).items()
                if isinstance(value, Tensor)
            ]
            self._refuse(f"{next(iter(loose), 'something')} is random and would not be saved; use register_buffer")
