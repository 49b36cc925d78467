"""EDM2, the paper's ImageNet-64 backbone: every operation keeps its activations' magnitude."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcm_ray.models.backbones import layers
from tcm_ray.models.backbones.layers import UnitLayer
from tcm_ray.models.backbones.unet import Place, ResidualBlock, UNet
from tcm_ray.models.blocks import Block, Context
from tcm_ray.models.spec import BuiltInSpec


def _act(v: Tensor) -> Tensor:
    return F.silu(v).div_(0.596)


def _mix(a: Tensor, b: Tensor, share: float) -> Tensor:
    length = math.hypot(1 - share, share)
    return (a * ((1 - share) / length)).add_(b, alpha=share / length)


def _join(a: Tensor, b: Tensor) -> Tensor:
    total = a.shape[1] + b.shape[1]
    return torch.cat([part * math.sqrt(total / (2 * part.shape[1])) for part in (a, b)], dim=1)


class _Fourier(nn.Module):
    freqs: Tensor
    phases: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("freqs", torch.empty(count))
        self.register_buffer("phases", torch.empty(count))

    def initialise(self, random: torch.Generator) -> None:
        self.freqs.normal_(0, 2 * math.pi, generator=random)
        self.phases.uniform_(0, 2 * math.pi, generator=random)

    def forward(self, noise_label: Tensor) -> Tensor:
        return (noise_label[:, None] * self.freqs + self.phases).cos() * math.sqrt(2)


class _Stem(Block):
    keeps_skip = True

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = UnitLayer(inputs + 1, outputs, 3)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        with_ones = F.pad(x.permute(0, 2, 3, 1), (0, 1), value=1).permute(0, 3, 1, 2)
        return self.conv(with_ones, context.arithmetic)


class _Block(ResidualBlock):
    def __init__(self, place: Place, embedding: int, head_channels: int) -> None:
        super().__init__(place)
        inputs = place.inputs
        outputs = place.outputs
        self.encodes = place.encodes
        self.heads = outputs // head_channels
        self.emb_gain = nn.Parameter(torch.zeros(()))
        self.conv_res0 = UnitLayer(outputs if place.encodes else inputs, outputs, 3, enlarge=place.resample == "up")
        self.emb_linear = UnitLayer(embedding, outputs)
        self.conv_res1 = UnitLayer(outputs, outputs, 3)
        self.conv_skip = UnitLayer(inputs, outputs, 1) if inputs != outputs else None
        if place.attends:
            self.attn_qkv = UnitLayer(outputs, 3 * outputs, 1)
            self.attn_proj = UnitLayer(outputs, outputs, 1)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        arithmetic = context.arithmetic
        if context.skip is not None:
            x = _join(x, context.skip)
        if self.resample == "down":
            x = layers.shrink(x)
        if self.encodes:
            x = layers.unit(x if self.conv_skip is None else self.conv_skip(x, arithmetic), dim=1)
        modulation = 1 + self.emb_linear(context.embedding) * self.emb_gain
        h = _act(self.conv_res0(_act(x), arithmetic) * modulation[:, :, None, None])
        h = self.conv_res1(context.drop(h), arithmetic)
        if not self.encodes and self.conv_skip is not None:
            x = self.conv_skip(x, arithmetic)
        x = _mix(layers.enlarge(x) if self.resample == "up" else x, h, 0.3)
        if self.attends:
            h = layers.attention(self.attn_qkv(x, arithmetic), self.heads, arithmetic, normalise=True)
            x = _mix(x, self.attn_proj(h, arithmetic), 0.3)
        return F.hardtanh(x, -256, 256)


class _Head(Block):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(()))
        self.conv = UnitLayer(inputs, outputs, 3)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.conv(x, context.arithmetic) * self.gain


class EDM2(UNet):
    """The magnitude-preserving U-Net of Karras et al."""

    floats_kept = 14

    def __init__(self, spec: BuiltInSpec) -> None:
        super().__init__(spec)
        first = spec.width * spec.multipliers[0]
        embedding = spec.width * max(spec.multipliers)
        self.emb_fourier = _Fourier(first)
        self.emb_noise = UnitLayer(first, embedding)
        self.emb_label = UnitLayer(spec.classes, embedding) if spec.classes else None
        channels = self.build(
            _Stem(spec.channels, first),
            first,
            lambda place: _Block(place, embedding, spec.head_channels),
            all_decoders_attend=True,
        )
        self.head = _Head(channels, spec.channels)

    def embed(self, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        embedding = self.emb_noise(self.emb_fourier(noise_label))
        if self.emb_label is not None and labels is not None:
            embedding = _mix(embedding, self.emb_label(layers.class_vectors(labels, self.spec.classes, embedding)), 0.5)
        return _act(embedding)
