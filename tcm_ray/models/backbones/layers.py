"""The layers that every backbone is built from. Tensors start empty: `Backbone.initialise` or a file fills them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tcm_ray.models.precision import EXACT, Exact

_UNIT_EPSILON = 1e-4


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2)


def _convolve_enlarging(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv_transpose2d(x, weight, bias, stride=2, padding=1)


def _enlarging_kernel(weight: Tensor) -> Tensor:
    """The 4×4 transposed kernel that equals doubling the pixels and then this 3×3 one, for 4/9 of the work."""
    padded = F.pad(weight, (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    kernel = (rows[..., 1:] + rows[..., :-1]).flip(2, 3).transpose(0, 1)
    return kernel.contiguous(memory_format=torch.channels_last)


class Layer(nn.Module):
    """A convolution or, with no kernel, a linear layer. `enlarge` doubles the resolution first."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 0, bias: bool = True, gain: float = 1, enlarge: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *[kernel, kernel] if kernel else []))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.starting_gain = gain
        self.enlarge = enlarge
        self.folded = False

    def initialise(self, random: torch.Generator) -> None:
        nn.init.xavier_uniform_(self.weight, self.starting_gain, generator=random)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def scaled_weight(self) -> Tensor:
        return self.weight

    def kernel(self) -> Tensor:
        if self.folded:
            return self.weight
        return _enlarging_kernel(self.scaled_weight()) if self.enlarge else self.scaled_weight()

    def fold(self, dtype: torch.dtype | None) -> None:
        """Replaces the weight by the kernel computed from it. The layer can then only be run."""
        kernel = self.kernel().detach()
        kernel = kernel.to(dtype) if dtype and kernel.ndim == 4 else kernel  # embeddings stay float32
        self.weight = nn.Parameter(kernel, requires_grad=False)
        self.folded = True

    def forward(self, x: Tensor, arithmetic: Exact = EXACT) -> Tensor:
        if self.weight.ndim == 2:
            return arithmetic.product(F.linear, x, self.kernel(), self.bias)
        return arithmetic.product(_convolve_enlarging if self.enlarge else _convolve, x, self.kernel(), self.bias)


def unit(v: Tensor, dim: int) -> Tensor:
    """v over its root mean square along an axis."""
    return v / (_UNIT_EPSILON + torch.linalg.vector_norm(v, dim=dim, keepdim=True) / math.sqrt(v.shape[dim]))


class UnitLayer(Layer):
    """A layer that applies unit(weight)/√fan-in, with the norms taken once a step instead of once a pass.

    Autograd sees them as constants, so `project_gradient` adds their share of the gradient afterwards.
    """

    scale: Tensor

    def __init__(self, inputs: int, outputs: int, kernel: int = 0, enlarge: bool = False) -> None:
        super().__init__(inputs, outputs, kernel, bias=False, enlarge=enlarge)
        self.fan_in = inputs * max(kernel, 1) ** 2
        self.register_buffer("scale", torch.empty(0), persistent=False)

    def initialise(self, random: torch.Generator) -> None:
        nn.init.normal_(self.weight, generator=random)

    def scaled_weight(self) -> Tensor:
        return self.weight * self.scale

    def _root_mean_square(self) -> Tensor:
        axes = list(range(1, self.weight.ndim))
        return torch.linalg.vector_norm(self.weight, dim=axes, keepdim=True) / math.sqrt(self.fan_in)

    def measure(self, renormalise: bool) -> None:
        if renormalise:
            self.weight.div_(_UNIT_EPSILON + self._root_mean_square())
        scale = 1 / ((_UNIT_EPSILON + self._root_mean_square()) * math.sqrt(self.fan_in))
        self.scale = self.scale.copy_(scale) if len(self.scale) else scale  # a CUDA graph holds its address

    def project_gradient(self) -> None:
        gradient = self.weight.grad
        size = self._root_mean_square()
        assert gradient is not None
        along = (gradient * self.weight).mean(list(range(1, gradient.ndim)), keepdim=True)
        gradient.addcmul_(self.weight, along / (size * (_UNIT_EPSILON + size)).clamp_min(1e-30), value=-1)


class GroupNorm(nn.GroupNorm):
    """DDPM++'s group norm."""

    def __init__(self, channels: int) -> None:
        super().__init__(min(32, channels // 4), channels, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        """The compiler's own expansion reads channels-last memory in scraps, so it gets sums by channel instead."""
        if not torch.compiler.is_dynamo_compiling():
            return super().forward(x)
        origin = x[:, :, :1, :1].detach()  # sums about a value of the channel's own do not cancel
        offset = (x - origin).mean((2, 3))
        square = (x - origin).square().mean((2, 3))
        groups = (self.num_groups, -1)
        means = (origin.flatten(1) + offset).unflatten(1, groups)
        variances = (square - offset**2).unflatten(1, groups)
        mean = means.mean(2, keepdim=True)
        scale = ((variances + (means - mean) ** 2).mean(2, keepdim=True) + self.eps).rsqrt() * self.weight.view(groups)
        shift = self.bias.view(groups) - mean * scale
        return x * scale.flatten(1)[:, :, None, None] + shift.flatten(1)[:, :, None, None]


def shrink(x: Tensor) -> Tensor:
    """Halves the resolution, by 2×2 means."""
    return F.avg_pool2d(x, 2)


def enlarge(x: Tensor) -> Tensor:
    """Doubles the resolution, by repeating pixels."""
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


def attention(qkv: Tensor, heads: int, arithmetic: Exact, normalise: bool = False) -> Tensor:
    """Self-attention over pixels. The channels are ordered (head, channel, q/k/v), as in published checkpoints."""
    _, channels, height, width = qkv.shape
    tokens = qkv.permute(0, 2, 3, 1).reshape(-1, height * width, heads, channels // (3 * heads), 3)
    tokens = tokens.permute(4, 0, 1, 2, 3).contiguous()
    q, k, v = (unit(tokens, -1) if normalise else tokens).transpose(2, 3).unbind()
    attended = arithmetic.attend(q, k, v).transpose(1, 2)
    return attended.reshape(-1, height, width, channels // 3).permute(0, 3, 1, 2)


def sinusoids(noise_label: Tensor, count: int) -> Tensor:
    """[sin, cos] of the noise label at frequencies from 1 to 1/10,000."""
    steps = torch.arange(count // 2, device=noise_label.device, dtype=noise_label.dtype)
    angles = noise_label[:, None] * 10000 ** (-steps / (count // 2 - 1))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def class_vectors(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    """One-hot times √classes. F.one_hot would check its input on the host."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).to(like.dtype) * math.sqrt(classes)
