"""The consistency residual at fixed times, in any precision."""

import copy

import numpy as np
import torch
from torch import Tensor

from tcm_ray.config.sections import StageConfig
from tcm_ray.data.blocks import Samples
from tcm_ray.method.preconditioners import from_pixels
from tcm_ray.method.times import earlier_time
from tcm_ray.models.backbone import Backbone
from tcm_ray.runtime.hardware import turn_off_tf32
from tcm_ray.training.losses import RowLosses, Rows

TIMES = (0.1, 1, 2.5, 10, 60)


@torch.no_grad()
def residuals(
    config: StageConfig, student: Backbone, teacher: Backbone | None, real: Samples, gap: float, precision: str
) -> Tensor:
    """Prediction − target as (TIMES, images, pixels), with the same noise in every call. Also takes `float64`."""
    turn_off_tf32()
    device, count, random = next(student.parameters()).device, len(real.images), torch.Generator().manual_seed(0)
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
        student, teacher = copy.deepcopy(student).double(), teacher and copy.deepcopy(teacher).double()
        dtype, precision = torch.float64, "float32"  # which is the name of unrounded arithmetic
    rows = Rows(*(part.to(device, dtype if part.is_floating_point() else None) for part in rows))
    prediction, target = RowLosses(config, student, teacher, precision).pair(rows, teacher is not None)
    return (prediction - target).reshape(len(TIMES), count, -1).double()
