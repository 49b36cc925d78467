"""`--dry-run`: what a stage would cost."""

import time

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from tcm_ray.config.sections import StageConfig
from tcm_ray.io.console import duration
from tcm_ray.models import building
from tcm_ray.models.backbone import Backbone
from tcm_ray.models.spec import BackboneSpec
from tcm_ray.runtime.hardware import best_device, without_tf32
from tcm_ray.training import resources

_SHARE_OF_CONVOLUTION_RATE = 0.55
_STEP_OVERHEAD_SECONDS = 0.005
_CARD_BYTES = 40 * 10**9


def forward_operations(network: Backbone) -> int:
    """Floating-point operations for one image, on a network from `building.outline`."""
    network.weights_changed()
    x = next(network.parameters()).new_zeros(1, *network.spec.image_shape)
    with FlopCounterMode(display=False) as counter:
        network(x, x.new_zeros(1), x.new_zeros(1, dtype=torch.int64))
    return counter.get_total_flops()


@without_tf32
def convolution_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large 3×3 convolution: the practical peak of this hardware."""
    random = torch.Generator(device)
    rows = 256 if device.type == "cuda" else 8
    x, weight = (
        torch.randn(shape, generator=random, device=device, dtype=dtype).contiguous(memory_format=torch.channels_last)
        for shape in ((rows, 256, 32, 32), (256, 256, 3, 3))
    )
    times = []
    for _ in range(8):
        started = time.perf_counter()
        F.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * rows * 32 * 32 * weight.numel() / min(times)


def describe(config: StageConfig, spec: BackboneSpec, steps_done: int) -> list[str]:
    """Lines on a stage's size, memory and time."""
    network = building.outline(spec)
    device = best_device()
    workers = config.workers or 1
    memory = resources.Memory.estimate(config, network, workers)
    precision = resources.choose_precision(config, network, device)
    operations = forward_operations(network)
    passes = config.objective.passes
    rate = convolution_rate(device, torch.float32 if precision == "float32" else torch.bfloat16)
    step = passes * operations * config.batch / (rate * _SHARE_OF_CONVOLUTION_RATE * workers) + _STEP_OVERHEAD_SECONDS
    steps = max(config.max_steps - steps_done, 0)
    sharded = " (state sharded)" if workers > 1 and resources.shards_state(config, network) else ""
    return [
        f"parameters: {resources.parameter_count(network):,}; {operations / 1e9:.3g} GFLOP a forward pass",
        f"memory on each of {workers} workers{sharded}: {memory.fixed / 1e9:.3g} GB, and {memory.per_row / 1e9:.3g} GB "
        f"a row; a 40 GB card takes {max(memory.rows_within(_CARD_BYTES), 0):,} rows in a pass",
        f"estimated time: {duration(steps * step)} for {steps:,} steps on {workers} × this machine's {device.type} "
        f"({precision}), without evaluation",
    ]
