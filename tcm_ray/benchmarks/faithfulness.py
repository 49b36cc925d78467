"""How well each precision keeps the residual: its median cosine with the float64 value."""

from collections.abc import Iterator

import torch.nn.functional as F

from tcm_ray.benchmarks import Inputs, Result, fixtures
from tcm_ray.benchmarks.plain import lively
from tcm_ray.data.blocks import Samples
from tcm_ray.data.manifest import holds_shards
from tcm_ray.data.shards import Shards
from tcm_ray.io import storage
from tcm_ray.models import importers, model_folder
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.spec import EDMSpec
from tcm_ray.runtime.hardware import best_device
from tcm_ray.training.plan import new_backbone
from tcm_ray.training.residuals import TIMES, residuals

GAPS = (*(2.0**-halvings for halvings in range(1, 10)), 0.001)  # CIFAR-10's schedule, which contains ImageNet's
_ROWS = 5


def cosines(
    student: Denoiser, teacher: Denoiser | None, real: Samples, gap: float, precisions: tuple[str, ...]
) -> dict[str, list[float]]:
    """For each precision, the median at each of TIMES. Dropout is on."""
    config = fixtures.preset("cifar10", "stage2")
    truth, *found = (residuals(config, student, teacher, real, gap, way) for way in ("float64", *precisions))
    medians = (F.cosine_similarity(rows, truth, dim=2, eps=1e-30).median(1).values.tolist() for rows in found)
    return {way: [round(value, 3) for value in values] for way, values in zip(precisions, medians, strict=True)}


def _denoiser(source: str | None) -> Denoiser:
    if source is None:
        return Denoiser(lively(new_backbone(fixtures.preset("small", "stage2"), 16, 3, 0)), EDMSpec())
    source = importers.anchored(source)
    info, backbone = importers.read(source) if importers.is_foreign(source) else model_folder.load(source)
    return Denoiser(backbone, info.preconditioner)


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the lowest cosine for each kind of target."""
    student = _denoiser(inputs.model).to(best_device())
    teacher = _denoiser(inputs.teacher).to(best_device()) if inputs.teacher else student.copy()
    spec = student.backbone.spec
    data = inputs.data and storage.absolute(inputs.data)
    folder = data if data and holds_shards(data) else fixtures.shards(inputs.scratch, data, _ROWS, spec.size)
    real = Shards(folder).rows(0, _ROWS)
    real = real._replace(images=real.images[..., : spec.channels])
    for name, target in (("student", None), ("teacher", teacher)):
        if name in inputs.names:
            table = {
                f"gap {gap:.3g}": cosines(student, target, real, gap, ("paired", "float32", "bfloat16")) for gap in GAPS
            }
            paired, exact = (min(min(row[way]) for row in table.values()) for way in ("paired", "float32"))
            details = {"weights": "trained" if inputs.model else "random", "times": TIMES, "table": table}
            yield Result(name, paired, exact, "lowest cosine", details)
