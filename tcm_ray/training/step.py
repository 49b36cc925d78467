"""One update: draws, micro-batches, gradients, optimizer. The host never waits for the device here."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from tcm_ray.config.sections import StageConfig
from tcm_ray.data.loader import Batch
from tcm_ray.method.objectives.base import Rows
from tcm_ray.method.preconditioners import from_pixels
from tcm_ray.models import compiling
from tcm_ray.models.backbone import Backbone, RunBlock
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.rehearsal import rehearse
from tcm_ray.models.spec import RegisteredSpec
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.hardware import keep_freed_memory, without_tf32
from tcm_ray.training import resources
from tcm_ray.training.cuda_graphs import GraphCache
from tcm_ray.training.draws import Draws, draw
from tcm_ray.training.row_losses import RowLosses
from tcm_ray.training.state import State

_GPU_ROW_UNIT = 8  # each new shape costs cuDNN a search, and a CUDA graph a recording


class StepResult(NamedTuple):
    """What a step leaves for the log. Tensors are still on the device."""

    row_losses: Tensor
    t: np.ndarray
    boundary: np.ndarray
    weights: np.ndarray
    gradient_norm: Tensor


class Stepper:
    """Makes a stage's updates. `first_step` and `first_gap` are where the starting model's schedules stood."""

    @without_tf32
    def __init__(
        self,
        config: StageConfig,
        denoiser: Denoiser,
        frozen: Denoiser | None,
        group: ProcessGroup,
        first_step: int = 0,
        first_gap: float = 1.0,
    ) -> None:
        keep_freed_memory()
        self.config = config
        self.group = group
        self.first_step = first_step
        self.first_gap = first_gap
        student = denoiser.backbone
        self.precision = resources.choose_precision(config, student, group.device)
        _make_trainable(config, student, self.precision)
        self.micro_batch = resources.choose_micro_batch(config, student, group.device, group.size)
        if frozen:
            frozen.to(group.device).backbone.fold()
        self.losses = RowLosses(config, denoiser.to(group.device), frozen, self.precision)
        self.objective = self.losses.objective
        sharded = resources.shards_state(config, student)
        self.state = State(config, student, self.losses.auxiliary, group, sharded, self.precision == "float16")
        self._noise = torch.Generator(group.device)
        self._row_unit = _GPU_ROW_UNIT if group.device.type == "cuda" and self.micro_batch >= _GPU_ROW_UNIT else 1
        if resources.compiles(config, student, group):
            self._compile()
        self._graphs = (
            GraphCache(self.losses) if resources.uses_cuda_graphs(config, student, group, self.micro_batch) else None
        )
        self._parallel = None
        if group.size > 1:  # every worker builds the same weights, so there is nothing to send at the start
            self._parallel = DistributedDataParallel(
                self.losses, broadcast_buffers=False, gradient_as_bucket_view=True, init_sync=False
            )

    def _compile(self) -> None:
        places = np.zeros(compiling.REHEARSAL_ROWS, np.int64)
        channels, *sides = self.state.network.spec.image_shape
        batch = Batch(places, np.zeros((len(places), *sides, channels), np.uint8), places)
        rows = self.rows(batch, self.draw(0, places), places)
        targets = set(self.draw(0, np.arange(self.config.batch)).teacher.tolist()) | {False}

        def run_once(run_block: RunBlock) -> None:
            self.losses.run_block = run_block
            with torch.enable_grad():
                for teacher in sorted(targets):
                    self.losses(rows, teacher)

        if self.group.size == 1:  # several workers have the cores' use between them
            compiling.compile_ahead(run_once, self.micro_batch, self.group.device)
        self.losses.run_block = compiling.compiled_run_block()

    def gap(self, step: int) -> float | None:
        return self.objective.gap(self.first_step + step, self.first_gap)

    def draw(self, step: int, rows: np.ndarray) -> Draws:
        span = self.losses.student.time_range
        return draw(self.objective, self.config.seed, self.first_step + step, self.gap(step), span, rows)

    @without_tf32
    @torch.enable_grad()
    def __call__(self, step: int, batch: Batch) -> StepResult:
        """Makes the stage's update number `step`, counted from zero."""
        idle = len(batch.rows) == 0
        if idle:  # DDP needs a pass from everyone
            images = np.zeros((1, *batch.images.shape[1:]), np.uint8)
            batch = Batch(np.zeros(1, np.int64), images, np.zeros(1, np.int64))
        draws = self.draw(step, batch.rows)
        order, parts = micro_batches(draws.teacher, self.micro_batch, self._row_unit)
        rows = self.rows(batch, draws, order)
        real = np.unique(order, return_index=True)[1]
        weights = np.zeros(len(order), np.float32)
        weights[real] = draws.weights * (0 if idle else self.group.size)  # DDP averages over workers, not rows
        scaled = self._on_device(weights) * self.state.loss_scale
        losses = [self._pass(rows.cut(part), teacher, scaled[part], part is parts[-1][0]) for part, teacher in parts]
        norm = self.state.update(step, self.first_step + step, keep_gradients=bool(self._graphs or self._parallel))
        own = slice(0 if idle else None)
        row_losses = torch.cat(losses)[self._on_device(real[own])]
        return StepResult(row_losses, draws.t[own], draws.boundary[own], draws.weights[own], norm)

    def _pass(self, rows: Rows, teacher: bool, weights: Tensor, last: bool) -> Tensor:
        if self._graphs:
            return self._graphs(rows, teacher, weights)
        with self._parallel.no_sync() if self._parallel and not last else contextlib.nullcontext():
            losses = (self._parallel or self.losses)(rows, teacher)
            losses.backward(weights)
        return losses.detach()

    def rows(self, batch: Batch, draws: Draws, order: np.ndarray) -> Rows:
        places, pixels, labels, t, r, keys = (self._on_device(a[order]) for a in (*batch, draws.t, draws.r, draws.keys))
        # The whole batch's noise, so that a row's does not depend on who holds it.
        self._noise.manual_seed(draws.noise_seed)
        noise = torch.randn((self.config.batch, *pixels.shape[1:]), generator=self._noise, device=self.group.device)
        return Rows(from_pixels(pixels), labels, noise[places].permute(0, 3, 1, 2), t, r, keys)

    def _on_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        device = self.group.device
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _make_trainable(config: StageConfig, student: Backbone, precision: str) -> None:
    for setting in ("compile", "recompute"):
        if getattr(config, setting):
            compiling.check_has_blocks(student, setting)
    if isinstance(student.spec, RegisteredSpec):
        for name in rehearse(student.spec, config.dropout, config.dropout_up_to, precision):
            student.tensors()[name].requires_grad_(False)  # DDP would wait for its gradient for ever


def micro_batches(teacher: np.ndarray, limit: int, unit: int = 1) -> tuple[np.ndarray, list[tuple[slice, bool]]]:
    """An order of the rows, and even slices of it of at most `limit` rows, each with one kind of target.

    Rows are repeated where a slice would not be a multiple of `unit`.
    """
    order = np.empty(0, np.int64)
    parts = []
    for kind in (True, False):
        rows = np.flatnonzero(teacher == kind)
        units = math.ceil(len(rows) / unit)
        pieces = math.ceil(units / (limit // unit))
        for piece in range(pieces):
            start, stop = (len(order) + unit * (units * edge // pieces) for edge in (piece, piece + 1))
            parts.append((slice(start, stop), kind))
        order = np.concatenate([order, np.resize(rows, units * unit)])
    return order, parts
