"""Stage 1 with `distill`: consistency distillation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tcm_ray.method import losses
from tcm_ray.method.objectives.base import Networks, Rows, Start
from tcm_ray.method.objectives.consistency import Consistency

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Distillation(Consistency):
    """Consistency, with the target's input one Euler step along the frozen diffusion model's flow."""

    stage = "stage1"
    switch = "distill"
    keeps_start = True
    passes = 5

    def refusal(self, start: Start) -> str | None:
        return None if start.is_diffusion else "is a consistency model, but this needs a diffusion model"

    def earlier(self, networks: Networks, rows: Rows, x: Tensor) -> Tensor:
        return losses.euler_step(x, networks.guide(rows, x), rows.t, rows.r)
