"""Any `nn.Module` as a backbone."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError, describe
from tcm_ray.models import registry
from tcm_ray.models.backbone import Backbone, Footprint, Pass, RunBlock
from tcm_ray.models.dropout import Dropout
from tcm_ray.models.precision import EXACT, Exact, arithmetic_for
from tcm_ray.models.spec import RegisteredSpec
from tcm_ray.models.stock_mode import StockMode
from tcm_ray.runtime.hardware import seeded

_FLOATS_KEPT = 3  # for each element that a layer puts out


def _build(spec: RegisteredSpec, seed: int) -> nn.Module:
    builder = registry.builder(spec.kind)
    try:
        arguments = inspect.signature(builder).bind(spec.size, spec.channels, spec.classes, **spec.arguments)
    except TypeError as error:
        raise TcmError(
            f"the builder of the backbone {spec.kind} does not take (size, channels, classes) and the "
            f"backbone_arguments: {error}"
        ) from error
    try:
        with seeded(seed):
            module = builder(*arguments.args, **arguments.kwargs)
    except Exception as error:  # someone else's code can raise anything
        raise TcmError(f"the backbone {spec.kind} cannot be built: {describe(error)}") from error
    if not isinstance(module, nn.Module) or not list(module.parameters()):
        raise TcmError(f"the builder of the backbone {spec.kind} must return a torch.nn.Module with parameters")
    for name, layer in module.named_modules():
        if any(map(nn.parameter.is_lazy, layer.parameters(recurse=False))):
            raise TcmError(f"the backbone {spec.kind}: {name} is a {type(layer).__name__}; give its sizes instead")
    return module.to("cpu").float()


class StockBackbone(Backbone):
    """A registered builder's module. In a training pass, its layers have the modes that the builder left them in."""

    spec: RegisteredSpec

    def __init__(self, spec: RegisteredSpec, seed: int) -> None:
        super().__init__(spec)
        self.module = _build(spec, seed)
        self.training_layers = [layer for layer in self.module.modules() if layer.training]
        self.eval()
        self._footprint: Footprint | None = None
        self._arrange()

    def _arrange(self) -> None:
        """Channels-last memory is faster, but breaks `view`, so a module has to say that it can take it."""
        self._layout = torch.channels_last if getattr(self.module, "channels_last", False) else torch.contiguous_format
        for weight in self.module.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.contiguous(memory_format=self._layout)

    def paired_forward(
        self,
        passes: Sequence[Pass],
        labels: Tensor | None,
        dropout: Dropout | None,
        precision: str,
        run_block: RunBlock | None = None,
    ) -> list[Tensor]:
        arithmetic = arithmetic_for(precision, len(passes))
        mode = self._mode(arithmetic, dropout)
        outputs = [self._call(passes[0], labels, mode, dropout is not None)]
        for second in passes[1:]:
            assert isinstance(second.network, StockBackbone)
            delta = second.network._mode(arithmetic.for_second_pass(second.network is self), dropout, mode)
            with torch.no_grad():
                outputs.append(second.network._call(second, labels, delta, dropout is not None))
        return outputs

    def _mode(self, arithmetic: Exact, dropout: Dropout | None, primary: StockMode | None = None) -> StockMode | None:
        if arithmetic is EXACT and dropout is None:
            return None
        names = {id(weight): name for name, weight in self.module.named_parameters()}
        return StockMode(arithmetic, dropout, self.codes, names, primary)

    def _call(self, call: Pass, labels: Tensor | None, mode: StockMode | None, training: bool) -> Tensor:
        for layer in self.training_layers:
            vars(layer)["training"] = training
        x = call.x.contiguous(memory_format=self._layout)
        with mode or contextlib.nullcontext():
            output = self.module(x, call.noise_label, labels if self.spec.classes else None)
        if not isinstance(output, Tensor) or output.shape != x.shape:
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise TcmError(f"the backbone {self.spec.kind} must return a tensor of shape {tuple(x.shape)}, not {found}")
        return output

    def footprint(self, recompute: bool = False) -> Footprint:
        if self._footprint is None:
            sizes = [0]
            leaves = [layer for layer in self.module.modules() if not list(layer.children())]
            x = next(self.parameters()).new_zeros(1, *self.spec.image_shape)
            with contextlib.ExitStack() as hooks, torch.no_grad():
                for layer in leaves:
                    hooks.enter_context(layer.register_forward_hook(lambda _, __, out: sizes.append(_elements(out))))
                self(x, x.new_zeros(1), x.new_zeros(1, dtype=torch.int64))
            usual = sum(size**2 for size in sizes) // max(sum(sizes), 1)
            self._footprint = Footprint(_FLOATS_KEPT * sum(sizes), max(usual, x.numel()))
        return self._footprint

    def is_wide(self) -> bool:
        kernels = [weight for weight in self.parameters() if weight.ndim == 4]
        wide = sum(weight.numel() for weight in kernels if min(weight.shape[:2]) >= 128)
        return wide > 0.8 * sum(weight.numel() for weight in kernels)

    def tensors(self) -> dict[str, Tensor]:
        """Every buffer too, since one that is not persistent may still be random. A tied weight has one name."""
        return dict(self.module.named_parameters()) | dict(self.module.named_buffers())

    def trainable(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def _must_be_finite(self, own: Tensor) -> bool:
        return isinstance(own, nn.Parameter) and own.is_floating_point()  # a buffer may be indices, or a mask of −∞

    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        self.to(next(iter(tensors.values())).device)
        for name, own in self.tensors().items():
            own.data = tensors[name].detach().to(own.dtype)
        self._arrange()


def _elements(output: object) -> int:
    return output.numel() if isinstance(output, Tensor) else 0
