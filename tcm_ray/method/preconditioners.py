"""f(x, t) = c_skip·x + c_out·F(c_in·x, ln(t)/4). Images are (N, C, H, W) and times (N,)."""

from collections.abc import Callable

import torch
from torch import Tensor

SIGMA_DATA = 0.5

Denoiser = Callable[[Tensor, Tensor], Tensor]


def per_row(values: Tensor) -> Tensor:
    return values.reshape(-1, 1, 1, 1)


def c_in(t: Tensor) -> Tensor:
    return (t.square() + SIGMA_DATA**2).rsqrt()


def c_skip(t: Tensor) -> Tensor:
    return SIGMA_DATA**2 / (t.square() + SIGMA_DATA**2)


def c_out(t: Tensor) -> Tensor:
    return t * SIGMA_DATA * c_in(t)


def backbone_inputs(x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    return per_row(c_in(t)) * x, t.log() / 4


def denoised(x: Tensor, t: Tensor, backbone_output: Tensor) -> Tensor:
    return per_row(c_skip(t)) * x + per_row(c_out(t)) * backbone_output


def denoise(backbone: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: Tensor) -> Tensor:
    return denoised(x, t, backbone(*backbone_inputs(x, t)))


def from_pixels(pixels: Tensor) -> Tensor:
    """uint8 (N, H, W, C) to images in −1..1."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
