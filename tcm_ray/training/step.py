"""One update: draws, micro-batches, gradients, optimizer. The host never waits for the device here."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tcm_ray.config import Config
from tcm_ray.data.loader import Batch
from tcm_ray.hardware import keep_freed_memory, turn_off_tf32
from tcm_ray.method import schedules
from tcm_ray.method.preconditioning import from_pixels
from tcm_ray.networks.backbone import Backbone
from tcm_ray.team import Team
from tcm_ray.training import resources
from tcm_ray.training.draws import Draws, draw
from tcm_ray.training.losses import RowLosses, Rows
from tcm_ray.training.state import State


class Outcome(NamedTuple):
    """What a step leaves for the log. Tensors are still on the device."""

    row_losses: Tensor
    t: np.ndarray
    boundary: np.ndarray
    weights: np.ndarray
    gradient_norm: Tensor


class Stepper:
    """`first_step` and `first_gap` are where the starting model's schedules stood."""

    def __init__(
        self,
        config: Config,
        student: Backbone,
        frozen: Backbone | None,
        team: Team,
        first_step: int = 0,
        first_gap: float = 1.0,
    ) -> None:
        turn_off_tf32()
        keep_freed_memory()
        self.config, self.team, self.first_step, self.first_gap = config, team, first_step, first_gap
        self.precision = resources.choose_precision(config, student, team.device)
        self.micro_batch = resources.choose_micro_batch(config, student, team.device, team.size)
        student = student.to(team.device)
        frozen = frozen.to(team.device).fold() if frozen else None
        self.state = State(config, student, team, resources.shards_state(config, student), self.precision == "float16")
        compiled = team.device.type == "cuda" if config.compile is None else config.compile
        self.losses = RowLosses(config, student, frozen, self.precision, compiled)
        self._parallel = None
        if team.size > 1:  # every member builds the same weights, so there is nothing to send at the start
            self._parallel = DistributedDataParallel(
                self.losses, broadcast_buffers=False, gradient_as_bucket_view=True, init_sync=False
            )
        self._noise = torch.Generator(team.device)

    def gap(self, step: int) -> float:
        config = self.config
        scheduled = schedules.gap(self.first_step + step, config.gap_base, config.gap_period, config.gap_min)
        return max(min(scheduled, self.first_gap), config.gap_min)

    def __call__(self, step: int, batch: Batch) -> Outcome:
        """Makes the stage's update number `step`, counted from zero."""
        idle = len(batch.rows) == 0
        if idle:  # DDP needs a pass from everyone
            images = np.zeros((1, *batch.images.shape[1:]), np.uint8)
            batch = Batch(np.zeros(1, np.int64), images, np.zeros(1, np.int64))
        draws = draw(self.config, self.first_step + step, self.gap(step), batch.rows)
        order = np.argsort(~draws.teacher, kind="stable")
        rows = self.rows(batch, draws, order)
        # DDP averages over workers, whatever their numbers of rows.
        weights = self._on_device(draws.weights[order] * (0 if idle else self.team.size)) * self.state.loss_scale
        parts = micro_batches(int(draws.teacher.sum()), len(order), self.micro_batch)
        row_losses = []
        for part, teacher in parts:
            communicate = self._parallel is None or part is parts[-1][0]
            with contextlib.nullcontext() if communicate else self._parallel.no_sync():  # type: ignore[union-attr]
                losses = (self._parallel or self.losses)(rows.cut(part), teacher)
                losses.backward(weights[part])
            row_losses.append(losses.detach())
        norm = self.state.update(step, self.first_step + step)
        real = order[: 0 if idle else None]
        return Outcome(
            torch.cat(row_losses)[: len(real)], draws.t[real], draws.boundary[real], draws.weights[real], norm
        )

    def rows(self, batch: Batch, draws: Draws, order: np.ndarray) -> Rows:
        places, pixels, labels, t, r, keys = (self._on_device(a[order]) for a in (*batch, draws.t, draws.r, draws.keys))
        # The whole batch's noise, so that a row's does not depend on who holds it.
        self._noise.manual_seed(draws.noise_seed)
        noise = torch.randn((self.config.batch, *pixels.shape[1:]), generator=self._noise, device=self.team.device)
        return Rows(from_pixels(pixels), labels, noise[places].permute(0, 3, 1, 2), t, r, keys)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor, device = torch.from_numpy(array), self.team.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def micro_batches(teacher_rows: int, rows: int, limit: int) -> list[tuple[slice, bool]]:
    """Even slices of at most `limit` rows, each with one kind of target: teacher rows first, then the others."""
    parts = []
    for start, count, teacher in ((0, teacher_rows, True), (teacher_rows, rows - teacher_rows, False)):
        pieces = math.ceil(count / limit)
        for piece in range(pieces):
            parts.append((slice(start + count * piece // pieces, start + count * (piece + 1) // pieces), teacher))
    return parts
