"""How well each precision keeps the residual: its median cosine with the float64 value."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F

from tcm_ray import model_folder, settings, storage
from tcm_ray.benchmarks import Inputs, Result, fixtures
from tcm_ray.benchmarks.plain import lively
from tcm_ray.data.blocks import Samples
from tcm_ray.data.manifest import holds_shards
from tcm_ray.data.shards import Shards
from tcm_ray.hardware import best_device, turn_off_tf32
from tcm_ray.method.preconditioning import from_pixels
from tcm_ray.method.times import earlier_time
from tcm_ray.networks.backbone import Backbone
from tcm_ray.training.losses import RowLosses, Rows
from tcm_ray.training.plan import new_backbone

TIMES = (0.1, 1, 2.5, 10, 60)
GAPS = (*(2.0**-halvings for halvings in range(1, 10)), 0.001)  # CIFAR-10's schedule, which contains ImageNet's
_ROWS = 5


def cosines(
    student: Backbone, teacher: Backbone | None, real: Samples, gap: float, precisions: tuple[str, ...]
) -> dict[str, list[float]]:
    """For each precision, the median at each of TIMES. Dropout is on."""
    device, count = next(student.parameters()).device, len(real.images)
    config, random = settings.changed(fixtures.preset("cifar10", "stage2")), torch.Generator().manual_seed(0)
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

    @torch.no_grad()
    def residual(precision: str, dtype: torch.dtype) -> torch.Tensor:
        first, second = (network and copy.deepcopy(network).to(dtype) for network in (student, teacher))
        converted = Rows(*(part.to(device, dtype if part.is_floating_point() else None) for part in rows))
        assert first is not None
        prediction, target = RowLosses(config, first, second, precision).pair(converted, teacher is not None)
        return (prediction - target).flatten(1).double()

    truth = residual("float32", torch.float64)
    found = {name: F.cosine_similarity(residual(name, torch.float32), truth, eps=1e-30) for name in precisions}
    return {name: [round(v, 3) for v in rows.view(-1, count).median(1).values.tolist()] for name, rows in found.items()}


def run(inputs: Inputs) -> Iterator[Result]:
    turn_off_tf32()
    stand_in = new_backbone(fixtures.preset("small", "stage2"), 16, 3, 0)
    student = model_folder.load(storage.absolute(inputs.model))[1] if inputs.model else lively(stand_in)
    teacher = model_folder.load(storage.absolute(inputs.teacher))[1] if inputs.teacher else copy.deepcopy(student)
    student, teacher = student.to(best_device()), teacher.to(best_device())
    data = inputs.data and storage.absolute(inputs.data)
    folder = data if data and holds_shards(data) else fixtures.shards(inputs.scratch, data, _ROWS, student.spec.size)
    real = Shards(folder).rows(0, _ROWS)
    real = real._replace(images=real.images[..., : student.spec.channels])
    for name, target in (("student", None), ("teacher", teacher)):
        if name in inputs.names:
            table = {
                f"gap {gap:.3g}": cosines(student, target, real, gap, ("paired", "float32", "bfloat16")) for gap in GAPS
            }
            paired, exact = (min(min(row[way]) for row in table.values()) for way in ("paired", "float32"))
            details = {"weights": "trained" if inputs.model else "random", "times": TIMES, "table": table}
            yield Result(name, paired, exact, "lowest cosine", details)
