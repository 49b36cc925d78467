"""One-step sampling beside the plain network's forward pass."""

import copy
import functools
from collections.abc import Iterator

import torch

from tcm_ray.benchmarks import Inputs, Result, fixtures, seconds
from tcm_ray.benchmarks.plain import PlainNetwork, lively
from tcm_ray.benchmarks.step import share_of_peak
from tcm_ray.config.sections import SamplingPrecision
from tcm_ray.method.preconditioners import to_pixels
from tcm_ray.method.times import T_MAX
from tcm_ray.models import building
from tcm_ray.models.generator import Generator
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.runtime.hardware import best_device, without_tf32
from tcm_ray.training.plan import new_backbone

_CASES: dict[str, SamplingPrecision] = {"cifar10": "float32", "cifar10-bfloat16": "bfloat16"}


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the sampling rates."""
    device = best_device()
    spec = new_backbone(fixtures.preset("cifar10", "stage2"), 32, 3, 0)
    network = lively(spec).to(device)
    info = ModelInfo(stage="stage1", backbone=spec)
    on_gpu = device.type == "cuda"
    count, batches = (256, 8) if on_gpu else (16, 1)
    plain = functools.partial(PlainNetwork(network), labels=None)

    denoise = building.preconditioner(info.preconditioner)

    @without_tf32
    @torch.no_grad()
    def draw_plainly() -> None:
        noise = torch.randn(count, *spec.image_shape, device=device)
        to_pixels(denoise(plain, T_MAX * noise, noise.new_full([count], T_MAX))).cpu()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        baseline = count / seconds(draw_plainly, 3, 1)
    for name, precision in _CASES.items():
        if name in inputs.names:
            generator = Generator(info, copy.deepcopy(network), precision)
            generator.frozen(on_gpu and precision != "float32" if inputs.compile is None else inputs.compile)
            rate = count * batches / seconds(functools.partial(generator.sample, range(count * batches)), 3, 1)
            yield Result(name, rate, baseline, "images/s", {"share_of_peak": share_of_peak(spec, rate, precision)})
