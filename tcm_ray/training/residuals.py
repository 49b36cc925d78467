"""The consistency residual at fixed times, in any precision."""

import numpy as np
import torch
from torch import Tensor

from tcm_ray.config.sections import StageConfig
from tcm_ray.data.blocks import Samples
from tcm_ray.method.losses import noised
from tcm_ray.method.objectives.base import Rows
from tcm_ray.method.preconditioners import from_pixels
from tcm_ray.method.times import earlier_time
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.runtime.hardware import without_tf32
from tcm_ray.training.row_losses import RowLosses

TIMES = (0.1, 1, 2.5, 10, 60)


@without_tf32
@torch.no_grad()
def residuals(
    config: StageConfig, student: Denoiser, teacher: Denoiser | None, real: Samples, gap: float, precision: str
) -> Tensor:
    """Prediction − target as (TIMES, images, pixels), with the same noise in every call. Also takes `float64`."""
    count = len(real.images)
    random = torch.Generator().manual_seed(0)
    t = np.repeat(np.array(TIMES, np.float32), count)
    images = from_pixels(torch.tensor(real.images)).repeat(len(TIMES), 1, 1, 1)
    rows = Rows(
        images,
        torch.tensor(real.labels).repeat(len(TIMES)),
        torch.randn(images.shape, generator=random),
        torch.tensor(t),
        torch.tensor(earlier_time(t.astype(float), gap), dtype=torch.float32),
        torch.randint(-(2**31), 2**31, (len(t), 2), generator=random, dtype=torch.int32),
    )
    dtype = torch.float32
    if precision == "float64":
        student = student.copy().double()
        teacher = teacher and teacher.copy().double()
        dtype = torch.float64
        precision = "float32"  # which is the name of unrounded arithmetic
    device = next(student.parameters()).device
    rows = Rows(*(part.to(device, dtype if part.is_floating_point() else None) for part in rows))
    x, earlier = (noised(rows.images, rows.noise, time) for time in (rows.t, rows.r))
    prediction, target = RowLosses(config, student, teacher, precision).pair(rows, x, earlier, teacher is not None)
    return (prediction - target).reshape(len(TIMES), count, -1).double()
