"""An objective's loss on one micro-batch, with the networks that it calls."""

import functools

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tcm_ray.config.sections import StageConfig
from tcm_ray.method.objectives.base import Rows
from tcm_ray.models import blocks
from tcm_ray.models.backbone import RunBlock
from tcm_ray.models.denoiser import Denoiser, denoise_together
from tcm_ray.models.dropout import Dropout
from tcm_ray.runtime.hardware import seeded


class RowLosses(nn.Module):
    """The module that DDP wraps, and the `Networks` that an objective sees. `frozen` is the starting model."""

    def __init__(self, config: StageConfig, student: Denoiser, frozen: Denoiser | None, precision: str) -> None:
        super().__init__()
        self.config = config
        self.objective = config.objective
        self.precision = precision
        self.student = student
        self._frozen = [frozen] if frozen else []  # in a list, where DDP does not look
        with seeded(config.seed):
            auxiliary = self.objective.auxiliary()
        self.auxiliary = None if auxiliary is None else auxiliary.to(next(student.parameters()).device)
        self.run_block: RunBlock = blocks.run_block

    def forward(self, rows: Rows, teacher: bool = False) -> Tensor:
        return self.objective.loss(self, rows, teacher)

    def predict(self, rows: Rows, x: Tensor) -> Tensor:
        return self._denoise(rows, [(self.student, x, rows.t)])[0]

    def pair(self, rows: Rows, x: Tensor, earlier: Tensor, teacher: bool) -> list[Tensor]:
        target = self._frozen[0] if teacher else self.student
        return self._denoise(rows, [(self.student, x, rows.t), (target, earlier, rows.r)])

    @torch.no_grad()
    def guide(self, rows: Rows, x: Tensor) -> Tensor:
        return self._frozen[0](x, rows.t, rows.labels, self.precision)

    def c_out(self, t: Tensor) -> Tensor:
        return self.student.preconditioner.c_out(t)

    def _denoise(self, rows: Rows, calls: list[tuple[Denoiser, Tensor, Tensor]]) -> list[Tensor]:
        run_block = self.run_block
        if self.config.recompute:
            run_block = functools.partial(checkpoint, run_block, use_reentrant=False, preserve_rng_state=False)
        dropout = Dropout(rows.keys, self.config.dropout, self.config.dropout_up_to)
        return denoise_together(calls, rows.labels, dropout, self.precision, run_block)
