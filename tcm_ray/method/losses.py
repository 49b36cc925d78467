"""Losses by row. Images are (N, C, H, W); times and results are (N,)."""

import numpy as np
import torch
from torch import Tensor

from tcm_ray.method.preconditioners import c_out, per_row


def diffusion_loss(prediction: Tensor, images: Tensor, t: Tensor) -> Tensor:
    return (prediction - images).square().sum((1, 2, 3)) / c_out(t).square()


def pseudo_huber(a: Tensor, b: Tensor, c: float) -> Tensor:
    """√(‖a − b‖² + c²) − c, in a form that neither cancels nor loses its gradient at a = b."""
    squared = (a - b).square().sum((1, 2, 3))
    return squared / ((squared + c**2).clamp_min(1e-24).sqrt() + c)


def consistency_loss(prediction: Tensor, target: Tensor, t: Tensor, r: Tensor, c: float, weighting: str) -> Tensor:
    weight = 1 / (t - r) if weighting == "gap" else 1 / c_out(t).square()
    return weight * pseudo_huber(prediction, target.detach(), c)


def noised(images: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    return torch.addcmul(images, per_row(t), noise)


def euler_step(x: Tensor, denoised: Tensor, t: Tensor, r: Tensor) -> Tensor:
    """x, moved from time t to r along a diffusion model's flow."""
    return x + per_row((r - t) / t) * (x - denoised)


def truncated_row_weights(boundary: np.ndarray, w_b: float) -> np.ndarray:
    """Weights over a global batch whose weighted sum is w_b·mean(boundary rows) + mean(the others)."""
    return np.where(boundary, w_b / boundary.sum(), 1 / (~boundary).sum())
