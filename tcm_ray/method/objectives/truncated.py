"""Stage 2: consistency training above t′ only."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from tcm_ray.method import times
from tcm_ray.method.objectives.base import Start, Times
from tcm_ray.method.objectives.consistency import Consistency
from tcm_ray.method.times import TimeRange

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class Truncated(Consistency):
    """w_b · mean(boundary rows, at t′) + mean(rows above t′). Below t′ the target is the frozen starting model's."""

    stage = "stage2"
    title = "Stage 2"
    follows = "stage1"
    seed_stream = 2
    keeps_start = True

    t_prime: float
    rho: float
    w_b: float
    time_distribution: Literal["student", "normal"]
    student_scale: float
    student_freedom: float

    @property
    def truncation(self) -> float:
        return self.t_prime

    @property
    def boundary_rows(self) -> int:
        """⌊ρB⌋ of the global batch, where 0.29 × 100 is 29."""
        return math.floor(round(self.rho * self.batch, 9))

    def conflict(self) -> str | None:
        if not 0 < self.boundary_rows < self.batch:
            missing = "consistency" if self.boundary_rows else "boundary"
            return f"rho {self.rho} leaves no {missing} rows in a batch of {self.batch}"
        return "distill is a way of training stage1 only" if self.distill else None

    def refusal(self, start: Start) -> str | None:
        if start.is_diffusion:
            return "is a diffusion model; run `tcm stage1` or `tcm train` from it"
        if start.t_prime and self.t_prime <= start.t_prime:
            return f"is untrained below t′ = {start.t_prime:g}; a further stage needs a larger --t-prime"
        return None

    def remedies(self) -> dict[str, float]:
        return {"w_b": max(3 * self.w_b, 0.3)}

    def draw(self, uniform: np.ndarray, places: np.ndarray, gap: float | None, span: TimeRange) -> Times:
        boundary = places < self.boundary_rows
        above = TimeRange(self.t_prime, span.highest)
        t = np.full(len(uniform), self.t_prime)
        if self.time_distribution == "student":
            t[~boundary] = times.log_student(uniform[~boundary], self.student_scale, self.student_freedom, above)
        else:
            t[~boundary] = times.log_normal(uniform[~boundary], self.time_mean, self.time_deviation, above)
        r = times.earlier_time(t, gap or self.gap_min)
        weights = np.where(boundary, self.w_b / self.boundary_rows, 1 / (self.batch - self.boundary_rows))
        return Times(t, r, weights, boundary, r < self.t_prime)  # decided in float64, where t′ is exactly t′
