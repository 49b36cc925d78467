"""A residual MLP over whole images: for tiny pictures on a CPU."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from tcm_ray.models.backbones import layers
from tcm_ray.models.backbones.layers import Layer
from tcm_ray.models.blocks import Block, BlockBackbone, Context
from tcm_ray.models.spec import BuiltInSpec

_EMBEDDING = 64


class _Stem(Block):
    def __init__(self, pixels: int, width: int) -> None:
        super().__init__()
        self.linear = Layer(pixels, width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.linear(x.flatten(1), context.arithmetic)


class _Block(Block):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dropout_shape = (width,)
        self.norm = nn.LayerNorm(width)
        self.linear0 = Layer(width, width)
        self.affine = Layer(_EMBEDDING, width)
        self.linear1 = Layer(width, width, gain=0.1)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        h = F.silu(self.linear0(self.norm(x), context.arithmetic) + self.affine(context.embedding))
        return x + self.linear1(context.drop(h), context.arithmetic)


class _Head(Block):
    def __init__(self, width: int, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.linear = Layer(width, math.prod(shape), gain=1e-5)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.linear(x, context.arithmetic).unflatten(1, self.shape)


class MLP(BlockBackbone):
    """Residual blocks of two linear layers."""

    floats_kept = 10

    def __init__(self, spec: BuiltInSpec) -> None:
        super().__init__(spec)
        self.map_label = Layer(spec.classes, _EMBEDDING) if spec.classes else None
        self.map_layer = Layer(_EMBEDDING, _EMBEDDING)
        stem = _Stem(math.prod(spec.image_shape), spec.width)
        head = _Head(spec.width, spec.image_shape)
        self.row = nn.ModuleList([stem, *(_Block(spec.width) for _ in range(spec.blocks)), head])

    def embed(self, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        embedding = layers.sinusoids(4 * noise_label, _EMBEDDING)
        if self.map_label is not None and labels is not None:
            embedding = embedding + self.map_label(layers.class_vectors(labels, self.spec.classes, embedding))
        return F.silu(self.map_layer(embedding))

    def is_wide(self) -> bool:
        return False

    def blocks(self) -> list[Block]:
        return list(self.row)  # type: ignore[arg-type]
