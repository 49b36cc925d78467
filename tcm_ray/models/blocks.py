"""Our own backbones are an embedding and a row of blocks, which two passes go through side by side."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from tcm_ray.models.backbone import Backbone, Footprint, Pass, RunBlock
from tcm_ray.models.backbones.layers import Layer, UnitLayer
from tcm_ray.models.dropout import Dropout, mask
from tcm_ray.models.precision import Exact, arithmetic_for
from tcm_ray.models.spec import BuiltInSpec

_FLOATS_KEPT_RECOMPUTING = 4


class Context(NamedTuple):
    """What a block gets beside its input."""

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


def run_block(
    blocks: list[Block],
    xs: list[Tensor],
    skips: list[Tensor] | None,
    embeddings: list[Tensor],
    masking: tuple[Tensor, Tensor, float] | None,
    precision: str,
) -> list[Tensor]:
    """One block of each pass, with one dropout mask. This is the unit that is compiled and checkpointed."""
    kept = mask(*masking) if masking else None
    arithmetic = arithmetic_for(precision, len(blocks))
    outputs = [blocks[0](xs[0], Context(embeddings[0], skips[0] if skips else None, kept, arithmetic))]
    if len(blocks) == 2:
        delta = arithmetic.for_second_pass(same_weights=blocks[0] is blocks[1])
        with torch.no_grad():
            outputs.append(blocks[1](xs[1], Context(embeddings[1], skips[1] if skips else None, kept, delta)))
    return outputs


_run_block = run_block


class BlockBackbone(Backbone):
    """A subclass gives `embed` and `blocks`. A primary pass's products need be kept for one block only."""

    spec: BuiltInSpec
    has_blocks = True
    floats_kept: ClassVar[int]  # for each element of a block's output

    def embed(self, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        raise NotImplementedError

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def paired_forward(
        self,
        passes: Sequence[Pass],
        labels: Tensor | None,
        dropout: Dropout | None,
        precision: str,
        run_block: RunBlock | None = None,
    ) -> list[Tensor]:
        networks = [network for network, _, _ in passes if isinstance(network, BlockBackbone)]
        embeddings = [self.embed(passes[0].noise_label, labels)]
        if len(passes) == 2:
            with torch.no_grad():
                embeddings.append(networks[1].embed(passes[1].noise_label, labels))
        xs = [x.contiguous(memory_format=torch.channels_last) for _, x, _ in passes]
        kept: list[list[Tensor]] = []
        for index, blocks in enumerate(zip(*(network.blocks() for network in networks), strict=True)):
            shape = blocks[0].dropout_shape
            masking = None
            if dropout and dropout.rate and shape and dropout.reaches(shape):
                masking = (self.codes.of(index, shape, xs[0].device), dropout.keys, dropout.rate)
            skips = kept.pop() if blocks[0].takes_skip else None
            xs = (run_block or _run_block)(list(blocks), xs, skips, embeddings, masking, precision)
            if blocks[0].keeps_skip:
                kept.append(xs)
        return xs

    def footprint(self, recompute: bool = False) -> Footprint:
        outputs = [math.prod(block.dropout_shape) for block in self.blocks() if block.dropout_shape]
        return Footprint(sum(outputs) * (_FLOATS_KEPT_RECOMPUTING if recompute else self.floats_kept), outputs[0])

    def is_wide(self) -> bool:
        return self.spec.width >= 128

    @torch.no_grad()
    def initialise(self, seed: int) -> Self:
        random = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if module is not self and hasattr(module, "initialise"):
                module.initialise(random)  # type: ignore[operator]
        self._arrange()
        return self

    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        self.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
        self._arrange()

    def _arrange(self) -> None:
        for layer in self._layers():
            if layer.weight.ndim == 4:
                layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
        self.weights_changed()

    def _layers(self) -> Iterator[Layer]:
        return (module for module in self.modules() if isinstance(module, Layer))

    def unit_layers(self) -> list[UnitLayer]:
        return [layer for layer in self._layers() if isinstance(layer, UnitLayer)]

    def fold(self, dtype: torch.dtype | None = None) -> Self:
        for layer in self._layers():
            layer.fold(dtype)
        return super().fold()
