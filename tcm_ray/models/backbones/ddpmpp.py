"""DDPM++, the paper's CIFAR-10 backbone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tcm_ray.models.backbones import layers
from tcm_ray.models.backbones.layers import GroupNorm, Layer
from tcm_ray.models.backbones.unet import Place, ResidualBlock, UNet
from tcm_ray.models.blocks import Block, Context
from tcm_ray.models.spec import BuiltInSpec

_NEARLY_ZERO = 1e-5


class _Stem(Block):
    keeps_skip = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = Layer(inputs, outputs, 3)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.conv(x, context.arithmetic)


class _Block(ResidualBlock):
    def __init__(self, place: Place, embedding: int) -> None:
        super().__init__(place)
        inputs = place.inputs
        outputs = place.outputs
        self.norm0 = GroupNorm(inputs)
        self.conv0 = Layer(inputs, outputs, 3, enlarge=place.resample == "up")
        self.affine = Layer(embedding, outputs)
        self.norm1 = GroupNorm(outputs)
        self.conv1 = Layer(outputs, outputs, 3, gain=_NEARLY_ZERO)
        self.skip = Layer(inputs, outputs, 1) if inputs != outputs or place.resample else None
        if place.attends:
            self.norm2 = GroupNorm(outputs)
            self.qkv = Layer(outputs, 3 * outputs, 1, gain=math.sqrt(0.2))
            self.proj = Layer(outputs, outputs, 1, gain=_NEARLY_ZERO)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        arithmetic = context.arithmetic
        if context.skip is not None:
            x = torch.cat([x, context.skip], dim=1)
        h = F.silu(self.norm0(x))
        if self.resample == "down":
            x = layers.shrink(x)
            h = layers.shrink(h)
        h = self.conv0(h, arithmetic).add_(self.affine(context.embedding)[:, :, None, None])
        h = self.conv1(context.drop(F.silu(self.norm1(h))), arithmetic)
        if self.skip is not None:
            x = self.skip(x, arithmetic)
        x = h.add_(layers.enlarge(x) if self.resample == "up" else x).mul_(math.sqrt(0.5))
        if self.attends:
            h = self.proj(layers.attention(self.qkv(self.norm2(x), arithmetic), 1, arithmetic), arithmetic)
            x = h.add_(x).mul_(math.sqrt(0.5))
        return x


class _Head(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm = GroupNorm(inputs)
        self.conv = Layer(inputs, outputs, 3, gain=_NEARLY_ZERO)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.conv(F.silu(self.norm(x)), context.arithmetic)


class DDPMPlusPlus(UNet):
    """The U-Net of Song et al., as EDM has it."""

    floats_kept = 13

    def __init__(self, spec: BuiltInSpec) -> None:
        super().__init__(spec)
        embedding = 4 * spec.width
        self.map_label = Layer(spec.classes, spec.width) if spec.classes else None
        self.map_layer0 = Layer(spec.width, embedding)
        self.map_layer1 = Layer(embedding, embedding)
        stem = _Stem(spec.channels, spec.width)
        channels = self.build(stem, spec.width, lambda place: _Block(place, embedding), all_decoders_attend=False)
        self.head = _Head(channels, spec.channels)

    def embed(self, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        embedding = layers.sinusoids(noise_label, self.spec.width)
        if self.map_label is not None and labels is not None:
            embedding = embedding + self.map_label(layers.class_vectors(labels, self.spec.classes, embedding))
        return F.silu(self.map_layer1(F.silu(self.map_layer0(embedding))))
