"""A stage's loss on one micro-batch."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tcm_ray.config.sections import StageConfig
from tcm_ray.method import losses
from tcm_ray.method.preconditioners import backbone_inputs, denoise, denoised
from tcm_ray.models.backbone import Backbone, Dropout, Pass, RunBlock, paired_forward, run_block


class Rows(NamedTuple):
    images: Tensor
    labels: Tensor
    noise: Tensor
    t: Tensor
    r: Tensor
    keys: Tensor

    def cut(self, part: slice) -> "Rows":
        return Rows(*(tensor[part] for tensor in self))


class RowLosses(nn.Module):
    """The module that DDP wraps. `frozen` is stage 2's teacher, or the diffusion model that stage 1 distils."""

    def __init__(self, config: StageConfig, student: Backbone, frozen: Backbone | None, precision: str) -> None:
        super().__init__()
        self.config, self.student, self.precision = config, student, precision
        self._frozen = [frozen] if frozen else []  # in a list, where DDP does not look
        self.dropout = Dropout.of(student, config.dropout, config.dropout_up_to, next(student.parameters()).device)
        self.run_block: RunBlock = run_block

    def forward(self, rows: Rows, teacher: bool = False) -> Tensor:
        if self.config.stage == "pretrain":
            x = losses.noised(rows.images, rows.noise, rows.t)
            (prediction,) = self._denoise(rows, [(self.student, x, rows.t)])
            return losses.diffusion_loss(prediction, rows.images, rows.t)
        prediction, target = self.pair(rows, teacher)
        config = self.config
        return losses.consistency_loss(prediction, target, rows.t, rows.r, config.huber_c, config.weighting)

    def pair(self, rows: Rows, teacher: bool) -> list[Tensor]:
        """The student's prediction at t, and the target at r from the teacher or the student."""
        x = losses.noised(rows.images, rows.noise, rows.t)
        if self.config.distill:
            with torch.no_grad():
                guide = functools.partial(self._frozen[0], labels=rows.labels, precision=self.precision)
                earlier = losses.euler_step(x, denoise(guide, x, rows.t), rows.t, rows.r)
        else:
            earlier = losses.noised(rows.images, rows.noise, rows.r)
        target = self._frozen[0] if teacher else self.student
        return self._denoise(rows, [(self.student, x, rows.t), (target, earlier, rows.r)])

    def _denoise(self, rows: Rows, calls: list[tuple[Backbone, Tensor, Tensor]]) -> list[Tensor]:
        passes = [Pass(network, *backbone_inputs(x, t)) for network, x, t in calls]
        run_block = self.run_block
        if self.config.recompute:
            run_block = functools.partial(checkpoint, run_block, use_reentrant=False, preserve_rng_state=False)
        outputs = paired_forward(passes, rows.labels, (self.dropout, rows.keys), self.precision, run_block)
        return [denoised(x, t, output) for (_, x, t), output in zip(calls, outputs, strict=True)]
