"""From noise to images."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tcm_ray.method.losses import euler_step, noised, per_row
from tcm_ray.method.times import TimeRange

Denoise = Callable[[Tensor, Tensor], Tensor]  # f(x, t)


def consistency_times(calls: int, mid_time: float, highest: float) -> list[float]:
    """The highest time first and the mid time last, evenly spaced in ln t."""
    return [highest] + [mid_time * (highest / mid_time) ** (1 - call / (calls - 1)) for call in range(1, calls)]


def consistency_sample(denoise: Denoise, noise: Sequence[Tensor], times: Sequence[Tensor]) -> Tensor:
    """Call k adds noise[k] at times[k] and denoises. It may cover only the first rows: the others are finished."""
    x = denoise(per_row(times[0]) * noise[0], times[0])
    for fresh, t in zip(noise[1:], times[1:], strict=True):
        rows = t.shape[0]
        x = torch.cat([denoise(noised(x[:rows], fresh, t), t), x[rows:]])
    return x


def heun_times(calls: int, span: TimeRange) -> list[float]:
    """Evenly spaced in t^(1/7). Heun's method makes two calls for each time but the last."""
    count = (calls + 1) // 2
    first = span.highest ** (1 / 7)
    last = span.lowest ** (1 / 7)
    return [span.highest] + [(first + (last - first) * index / (count - 1)) ** 7 for index in range(1, count)]


def heun_sample(denoise: Denoise, noise: Tensor, times: Sequence[float]) -> Tensor:
    """Follows a diffusion model's flow down through the times, and denoises at the last."""
    rows = [noise.new_full(noise.shape[:1], t) for t in times]
    x = times[0] * noise
    for t, r in pairwise(rows):
        guess = euler_step(x, denoise(x, t), t, r)
        x = (x + guess + per_row((r - t) / r) * (guess - denoise(guess, r))) / 2
    return denoise(x, rows[-1])
