"""The U-Net plan that DDPM++ and EDM2 share, under the names of their published checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import nn

from tcm_ray.models.blocks import Block, BlockBackbone
from tcm_ray.models.spec import BuiltInSpec


@dataclass(frozen=True)
class Place:
    """A residual block's place in the plan."""

    resolution: int
    inputs: int
    outputs: int
    encodes: bool
    resample: Literal["down", "up"] | None = None
    skip_channels: int = 0
    attends: bool = False


class ResidualBlock(Block):
    """A block that knows its place in the U-Net."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.resample = place.resample
        self.attends = place.attends
        self.keeps_skip = place.encodes
        self.takes_skip = place.skip_channels > 0
        self.dropout_shape = (place.outputs, place.resolution, place.resolution)


class UNet(BlockBackbone):
    """An encoder, a decoder and a head."""

    def __init__(self, spec: BuiltInSpec) -> None:
        super().__init__(spec)
        self.enc = nn.ModuleDict()
        self.dec = nn.ModuleDict()

    def build(self, stem: Block, channels: int, block: Callable[[Place], Block], all_decoders_attend: bool) -> int:
        """Lays out the blocks after a stem that gives `channels`. Returns the channels that leave the decoder."""
        spec = self.spec
        self.enc[f"{spec.size}x{spec.size}_conv"] = stem
        skips = [channels]

        def add(name: str, place: Place) -> int:
            (self.enc if place.encodes else self.dec)[f"{place.resolution}x{place.resolution}_{name}"] = block(place)
            if place.encodes:
                skips.append(place.outputs)
            return place.outputs

        levels = [(spec.size >> level, spec.width * factor) for level, factor in enumerate(spec.multipliers)]
        for size, wide in levels:
            if size != spec.size:
                add("down", Place(size, channels, channels, True, "down"))
            for index in range(spec.blocks):
                channels = add(f"block{index}", Place(size, channels, wide, True, attends=size in spec.attention))
        for size, wide in reversed(levels):
            if size == levels[-1][0]:
                add("in0", Place(size, channels, channels, False, attends=True))
                add("in1", Place(size, channels, channels, False))
            else:
                add("up", Place(size, channels, channels, False, "up"))
            for index in range(spec.blocks + 1):
                attends = size in spec.attention and (all_decoders_attend or index == spec.blocks)
                skip = skips.pop()
                channels = add(f"block{index}", Place(size, channels + skip, wide, False, None, skip, attends))
        return channels

    def blocks(self) -> list[Block]:
        return [*self.enc.values(), *self.dec.values(), self.head]  # type: ignore[list-item]
