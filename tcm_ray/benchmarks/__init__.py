"""`tcm benchmark`: this package beside plain baselines, as ratios within one run."""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

# Each group is a module with `run(inputs)`, which yields these.
GROUPS = {
    "step": [
        f"{case}{variant}"
        for case in ("cifar10-stage2", "cifar10-stage1", "imagenet64-s-stage2", "diffusers-stage2")
        for variant in ("", "-float32")
    ],
    "sample": ["cifar10", "cifar10-bfloat16"],
    "faithfulness": ["student", "teacher"],
    "loader": ["first-epoch", "later-epochs"],
    "streaming": ["first-epoch", "first-epoch-256", "indexing"],
    "prepare": ["small-images", "camera-jpegs"],
    "evaluate": ["inception", "frechet"],
    "job": ["steady-rate", "two-workers"],
    "serve": ["lone-request", "32-clients", "batched-rate"],
}
HEADLINE = ("step/cifar10-stage2", "step/cifar10-stage1", "step/imagenet64-s-stage2", "sample/cifar10-bfloat16")


@dataclass(frozen=True)
class Inputs:
    """What a group of benchmarks is run with."""

    names: frozenset[str]  # the cases of this group that were asked for
    scratch: str
    data: str | None = None
    model: str | None = None
    teacher: str | None = None
    compile: bool | None = None


@dataclass(frozen=True)
class Result:
    """Our figure beside the baseline's."""

    name: str
    ours: float
    baseline: float
    unit: str
    details: dict[str, Any] = field(default_factory=dict)
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        """Above 1, ours is better."""
        return self.baseline / self.ours if self.lower_is_better else self.ours / self.baseline


def seconds(action: Callable[[], object], repeats: int = 1, warm_ups: int = 0) -> float:
    """The median time. The action must wait for any device that it uses."""
    times = []
    for _ in range(warm_ups + repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_ups:])


def peak_megabytes() -> float:
    """Of this process. Linux hands a new process its parent's peak, unless it is read from /proc."""
    try:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    except FileNotFoundError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """So that neither side inherits the other's memory or settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
