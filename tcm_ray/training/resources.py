"""The choices that depend on the hardware, and the memory a worker needs."""

import math
from dataclasses import dataclass

import psutil
import torch

from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import TcmError
from tcm_ray.models.backbone import Backbone
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.hardware import has_fast_bfloat16

_SHARD_ABOVE_PARAMETERS = 200_000_000
_CPU_ACTIVATION_BYTES = 1 << 30  # larger passes are no faster on a CPU
_USABLE_SHARE = 0.85
_REPLAYED_SHARE = 0.2  # of a card; larger passes keep it busy as they are, and recording takes their memory twice
_COMPILE_ABOVE_BYTES = 5e13  # of activations over a stage: about ten minutes of an H100, uncompiled


def choose_precision(config: StageConfig, network: Backbone, device: torch.device) -> str:
    """Narrow layers on a CPU spend more on converting than bfloat16 saves."""
    if config.precision != "auto":
        return config.precision
    worthwhile = device.type == "cuda" or network.is_wide()
    return "paired" if worthwhile and has_fast_bfloat16(device) else "float32"


def parameter_count(network: Backbone) -> int:
    """How many numbers a backbone's parameters hold."""
    return sum(weight.numel() for weight in network.parameters())


def shards_state(config: StageConfig, network: Backbone) -> bool:
    """Whether the optimizer's state and the averages are shared out over the workers."""
    return parameter_count(network) > _SHARD_ABOVE_PARAMETERS if config.shard_state is None else config.shard_state


@dataclass(frozen=True)
class Memory:
    """Bytes on one worker."""

    fixed: int
    per_row: int

    @classmethod
    def estimate(cls, config: StageConfig, network: Backbone, workers: int) -> "Memory":
        # Weights, gradients, and the kernels that a pass derives from the weights; then any frozen network.
        whole = 3 + config.objective.keeps_start
        shared = (2 + len(config.average_rates)) / (workers if shards_state(config, network) else 1)
        kept = network.footprint(config.recompute).kept
        pixels = math.prod(network.spec.image_shape)
        return cls(round(4 * parameter_count(network) * (whole + shared)), 4 * (kept + 16 * pixels))

    def rows_within(self, capacity: float) -> int:
        return int((capacity * _USABLE_SHARE - self.fixed) // self.per_row)


def choose_micro_batch(config: StageConfig, network: Backbone, device: torch.device, workers: int) -> int:
    """The most rows that one pass should have."""
    if config.micro_batch:
        return config.micro_batch
    memory = Memory.estimate(config, network, workers)
    on_gpu = device.type == "cuda"
    capacity = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    rows = memory.rows_within(capacity)
    if rows < 1:
        raise TcmError(
            f"a worker needs about {(memory.fixed + memory.per_row) / 2**30:.0f} GB and has {capacity / 2**30:.0f}; "
            "use more workers with --shard-state True, or try anyway with --micro-batch 1 --recompute"
        )
    return min(rows, config.batch, rows if on_gpu else max(_CPU_ACTIVATION_BYTES // memory.per_row, 4))


def compiles(config: StageConfig, network: Backbone, group: ProcessGroup) -> bool:
    """On a GPU, where the stage is long enough to pay for it."""
    if config.compile is not None:
        return config.compile
    activations = Memory.estimate(config, network, group.size).per_row * config.batch * config.max_steps / group.size
    return group.device.type == "cuda" and network.has_blocks and activations > _COMPILE_ABOVE_BYTES


def uses_cuda_graphs(config: StageConfig, network: Backbone, group: ProcessGroup, micro_batch: int) -> bool:
    """Whether passes become CUDA graphs. DDP's hooks and recomputing need Python in the backward pass."""
    if group.device.type != "cuda" or group.size > 1 or config.recompute or not network.has_blocks:
        return False
    capacity = torch.cuda.get_device_properties(group.device).total_memory
    return Memory.estimate(config, network, 1).per_row * micro_batch < _REPLAYED_SHARE * capacity
