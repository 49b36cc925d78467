"""Pretraining: a diffusion model, as in EDM."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tcm_ray.method import losses, times
from tcm_ray.method.objectives.base import Networks, Objective, Rows, Start, Times
from tcm_ray.method.times import TimeRange

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Diffusion(Objective):
    """‖f(x₀ + tε, t) − x₀‖² / c_out², with ln t normal."""

    stage = "pretrain"
    title = "Pretraining"
    seed_stream = 0
    sampler = "heun"
    passes = 3

    time_mean: float
    time_deviation: float

    def refusal(self, start: Start) -> str | None:
        return None if start.is_diffusion else "is a consistency model, but this needs a diffusion model"

    def draw(self, uniform: np.ndarray, places: np.ndarray, gap: float | None, span: TimeRange) -> Times:
        t = times.log_normal(uniform, self.time_mean, self.time_deviation, span)
        return self.evenly(t, t)

    def loss(self, networks: Networks, rows: Rows, teacher: bool) -> Tensor:
        prediction = networks.predict(rows, losses.noised(rows.images, rows.noise, rows.t))
        return losses.squared_distance(prediction, rows.images) / networks.c_out(rows.t).square()
