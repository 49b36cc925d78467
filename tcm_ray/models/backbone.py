"""A backbone is an embedding and a row of blocks. One walk runs it, alone or in step with a second pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError
from tcm_ray.models import dropout
from tcm_ray.models.backbones.layers import Layer, UnitLayer
from tcm_ray.models.precision import Exact, arithmetic_for
from tcm_ray.models.spec import BackboneSpec

RunBlock = Callable[..., list[Tensor]]  # `run_block`, or a compiled form of it


class Context(NamedTuple):
    embedding: Tensor
    skip: Tensor | None
    mask: Tensor | None
    arithmetic: Exact

    def drop(self, x: Tensor) -> Tensor:
        return x if self.mask is None else x * self.mask


class Block(nn.Module):
    """Called with (x, Context)."""

    keeps_skip = False
    takes_skip = False
    dropout_shape: tuple[int, ...] | None = None  # of one row, where the block has dropout


class Backbone(nn.Module):
    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec

    def embed(self, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        raise NotImplementedError

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None, precision: str = "float32") -> Tensor:
        return paired_forward([Pass(self, x, noise_label)], labels, precision=precision)[0]

    @torch.no_grad()
    def initialise(self, seed: int) -> Self:
        random = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if module is not self and hasattr(module, "initialise"):
                module.initialise(random)  # type: ignore[operator]
        return self._arranged()

    def adopt(self, tensors: Mapping[str, Tensor], source: str) -> Self:
        """Takes exactly these tensors as its own: a missing, extra or misshapen one is an error."""
        wanted = self.state_dict()
        faults = [f"{name} is missing" for name in wanted if name not in tensors]
        for name, tensor in tensors.items():
            if name not in wanted:
                faults.append(f"{name} is not expected")
            elif tensor.shape != wanted[name].shape:
                faults.append(f"{name} has shape {list(tensor.shape)}, not {list(wanted[name].shape)}")
            elif not tensor.is_floating_point() or not torch.stack(tensor.aminmax()).isfinite().all():
                faults.append(f"{name} does not hold finite floats")
        if faults:
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise TcmError(f"{source}: does not fit a {self.spec.kind} network: {faults[0]}{more}")
        self.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
        return self._arranged()

    def _arranged(self) -> Self:
        for layer in self._layers():
            if layer.weight.ndim == 4:
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.weights_changed()
        return self

    def _layers(self) -> Iterator[Layer]:
        return (module for module in self.modules() if isinstance(module, Layer))

    def unit_layers(self) -> list[UnitLayer]:
        return [layer for layer in self._layers() if isinstance(layer, UnitLayer)]

    @torch.no_grad()
    def weights_changed(self) -> None:
        """To be called after any change to the weights."""
        for layer in self.unit_layers():
            layer.measure(renormalise=False)

    def fold(self, dtype: torch.dtype | None = None) -> Self:
        for layer in self._layers():
            layer.fold(dtype)
        return self.requires_grad_(False)


class Pass(NamedTuple):
    network: Backbone
    x: Tensor
    noise_label: Tensor


@dataclass(frozen=True)
class Dropout:
    rate: float
    codes: list[Tensor | None]  # by block

    @classmethod
    def of(cls, network: Backbone, rate: float, up_to: int | None, device: torch.device) -> "Dropout":
        def codes(index: int, shape: tuple[int, ...] | None) -> Tensor | None:
            if not rate or shape is None or (up_to and len(shape) == 3 and shape[-1] > up_to):
                return None
            return dropout.element_codes(index, shape).to(device)

        return cls(rate, [codes(index, block.dropout_shape) for index, block in enumerate(network.blocks())])


def run_block(
    blocks: list[Block],
    xs: list[Tensor],
    skips: list[Tensor] | None,
    embeddings: list[Tensor],
    masking: tuple[Tensor, Tensor, float] | None,
    precision: str,
) -> list[Tensor]:
    """One block of each pass, with one dropout mask. This is the unit that is compiled and checkpointed."""
    mask = dropout.mask(*masking) if masking else None
    arithmetic = arithmetic_for(precision, len(blocks))
    outputs = [blocks[0](xs[0], Context(embeddings[0], skips[0] if skips else None, mask, arithmetic))]
    if len(blocks) == 2:
        following = arithmetic.for_second_pass(same_weights=blocks[0] is blocks[1])
        with torch.no_grad():
            outputs.append(blocks[1](xs[1], Context(embeddings[1], skips[1] if skips else None, mask, following)))
    return outputs


def paired_forward(
    passes: Sequence[Pass],
    labels: Tensor | None,
    masks: tuple[Dropout, Tensor] | None = None,
    precision: str = "float32",
    run_block: RunBlock = run_block,
) -> list[Tensor]:
    """F for one pass or two. Only the first carries gradients. `masks` is the dropout and each row's key."""
    embeddings = [passes[0].network.embed(passes[0].noise_label, labels)]
    for network, _, noise_label in passes[1:]:
        with torch.no_grad():
            embeddings.append(network.embed(noise_label, labels))
    xs = [x.contiguous(memory_format=torch.channels_last) for _, x, _ in passes]
    kept: list[list[Tensor]] = []
    for index, blocks in enumerate(zip(*(network.blocks() for network, _, _ in passes), strict=True)):
        masking = None
        if masks and masks[0].codes[index] is not None:
            masking = (masks[0].codes[index], masks[1], masks[0].rate)
        xs = run_block(list(blocks), xs, kept.pop() if blocks[0].takes_skip else None, embeddings, masking, precision)
        if blocks[0].keeps_skip:
            kept.append(xs)
    return xs
