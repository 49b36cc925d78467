"""Our training step beside the plain one, on the paper's networks and on a diffusers U-Net."""

import itertools
import time
from collections.abc import Iterator

import numpy as np
import torch

from tcm_ray.benchmarks import Inputs, Result, fixtures, in_new_process, peak_megabytes, seconds
from tcm_ray.benchmarks.plain import PlainStepper, lively
from tcm_ray.config import values
from tcm_ray.config.sections import StageConfig
from tcm_ray.data.loader import Batch
from tcm_ray.method.preconditioners import from_pixels
from tcm_ray.models import building
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.spec import BackboneSpec, EDMSpec, PreconditionerSpec
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.hardware import best_device, without_tf32
from tcm_ray.training import forecast
from tcm_ray.training.plan import new_backbone
from tcm_ray.training.step import Stepper

# preset, stage, classes; then rows in a step and in a pass, on a CPU and on a GPU
_CASES: dict[str, tuple[str, str, int, tuple[int, int], tuple[int, int]]] = {
    "cifar10-stage2": ("cifar10", "stage2", 0, (16, 16), (1024, 256)),
    "cifar10-stage1": ("cifar10", "stage1", 0, (16, 16), (512, 256)),
    "imagenet64-s-stage2": ("imagenet64-s", "stage2", 1000, (8, 8), (512, 64)),
    "diffusers-stage2": ("cifar10", "stage2", 0, (16, 16), (1024, 256)),
}


@without_tf32
def _time_step(
    config: StageConfig, spec: BackboneSpec, scalings: PreconditionerSpec, ours: bool
) -> tuple[float, float, str, float]:
    """Images a second, peak megabytes, the precision, and the seconds until the first step had ended."""
    started = time.perf_counter()
    device = best_device()
    network = Denoiser(lively(spec), scalings)
    steps = itertools.count()
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = not ours  # the baseline has one shape to tune for
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (config.batch, spec.size, spec.size, spec.channels), np.uint8)
    labels = random.integers(0, max(spec.classes, 1), config.batch)
    if ours:
        teacher = network.copy() if config.objective.keeps_start else None
        stepper = Stepper(config, network, teacher, ProcessGroup(device), first_gap=config.gap_min)
        precision = stepper.precision

        def step() -> None:
            stepper(next(steps), Batch(np.arange(config.batch), pixels, labels)).gradient_norm.item()
    else:
        precision = "float16" if on_gpu and spec.kind == "edm2" else "float32"
        plain = PlainStepper(config, network, device, precision == "float16")
        del network

        def step() -> None:
            images = from_pixels(torch.from_numpy(pixels).to(device)).contiguous()
            plain(next(steps), images, torch.from_numpy(labels).to(device), torch.randn_like(images))

    step()
    first_step = time.perf_counter() - started
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # cuDNN's search tries large workspaces
    rate = config.batch / seconds(step, 7 if on_gpu and ours else 2)
    return rate, torch.cuda.max_memory_allocated() / 2**20 if on_gpu else peak_megabytes(), precision, first_step


def share_of_peak(spec: BackboneSpec, passes_a_second: float, precision: str) -> float:
    """Of what a lone large convolution reaches on this hardware, in the same precision."""
    peak = forecast.convolution_rate(best_device(), torch.float32 if precision == "float32" else torch.bfloat16)
    return round(passes_a_second * forecast.forward_operations(building.outline(spec)) / peak, 2)


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the training rates."""
    on_gpu = best_device().type == "cuda"
    compiles = on_gpu if inputs.compile is None else inputs.compile
    for case, (preset, stage, classes, cpu_rows, gpu_rows) in _CASES.items():
        base = fixtures.preset(preset, stage)
        (batch, micro_batch) = gpu_rows if on_gpu else cpu_rows
        base = values.changed(base, batch=batch, micro_batch=micro_batch, compile=compiles)
        spec = new_backbone(base, base.size or 0, 3, classes)
        baseline = None
        scalings: PreconditionerSpec = EDMSpec()
        if case.startswith("diffusers"):
            spec, scalings = fixtures.ddpm_cifar10()
            base = values.changed(base, dropout=None, compile=False)
        for name, asked in ((case, "auto"), (f"{case}-float32", "float32")):
            if name in inputs.names:
                baseline = baseline or in_new_process(_time_step, base, spec, scalings, False)
                rate, memory, precision, first_step = in_new_process(
                    _time_step, values.changed(base, precision=asked), spec, scalings, True
                )
                details = {"precision": precision, "baseline_precision": baseline[2], "batch": batch}
                details |= {"megabytes": round(memory), "baseline_megabytes": round(baseline[1])}
                details |= {"share_of_peak": share_of_peak(spec, 4 * rate, precision)}
                details |= {"seconds_to_first_step": round(first_step)}
                yield Result(name, rate, baseline[0], "images/s", details)
