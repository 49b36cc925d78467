"""Stage 1: consistency training over all times."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from tcm_ray.method import losses, schedules, times
from tcm_ray.method.objectives.base import Networks, Objective, Rows, Start, Times
from tcm_ray.method.times import TimeRange

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Consistency(Objective):
    """weight(t) · d(f(x₀ + tε, t), stopgrad f(x₀ + rε, r)), with ln t normal and r a shrinking gap below t."""

    stage = "stage1"
    title = "Stage 1"
    follows = "pretrain"
    seed_stream = 1
    sampler = "consistency"
    passes = 4

    time_mean: float
    time_deviation: float
    gap_base: float
    gap_period: int
    gap_min: float
    huber_c: float
    weighting: Literal["gap", "c_out"]
    distill: bool

    def refusal(self, start: Start) -> str | None:
        return "is truncated; stage1 starts from a diffusion or stage-1 model" if start.t_prime else None

    def gap(self, step: int, first_gap: float) -> float:
        return max(min(schedules.gap(step, self.gap_base, self.gap_period, self.gap_min), first_gap), self.gap_min)

    def draw(self, uniform: np.ndarray, places: np.ndarray, gap: float | None, span: TimeRange) -> Times:
        t = times.log_normal(uniform, self.time_mean, self.time_deviation, span)
        return self.evenly(t, times.earlier_time(t, gap or self.gap_min))

    def earlier(self, networks: Networks, rows: Rows, x: Tensor) -> Tensor:
        """The target's input."""
        return losses.noised(rows.images, rows.noise, rows.r)

    def pair(self, networks: Networks, rows: Rows, teacher: bool) -> list[Tensor]:
        """The prediction and the target."""
        x = losses.noised(rows.images, rows.noise, rows.t)
        return networks.pair(rows, x, self.earlier(networks, rows, x), teacher)

    def loss(self, networks: Networks, rows: Rows, teacher: bool) -> Tensor:
        prediction, target = self.pair(networks, rows, teacher)
        weight = 1 / (rows.t - rows.r) if self.weighting == "gap" else 1 / networks.c_out(rows.t).square()
        return weight * losses.pseudo_huber(prediction, target.detach(), self.huber_c)
