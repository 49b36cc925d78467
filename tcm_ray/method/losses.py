"""Distances and noising. Images are (N, C, H, W); times and results are (N,)."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def per_row(values: Tensor) -> Tensor:
    """Shapes (N,) to multiply images."""
    return values.reshape(-1, 1, 1, 1)


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    """‖a − b‖², over whole images."""
    return (a - b).square().sum((1, 2, 3))


def pseudo_huber(a: Tensor, b: Tensor, c: float) -> Tensor:
    """√(‖a − b‖² + c²) − c, in a form that neither cancels nor loses its gradient at a = b."""
    squared = squared_distance(a, b)
    return squared / ((squared + c**2).clamp_min(1e-24).sqrt() + c)


def noised(images: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """x₀ + t·ε."""
    return images.addcmul(per_row(t), noise)


def euler_step(x: Tensor, denoised: Tensor, t: Tensor, r: Tensor) -> Tensor:
    """x, moved from time t to r along a diffusion model's flow."""
    return x + per_row((r - t) / t) * (x - denoised)
