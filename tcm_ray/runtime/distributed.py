"""The processes that share one job, and how they talk. A process group of one needs no process group."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tcm_ray.errors import TcmError
from tcm_ray.runtime.hardware import best_device

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """This worker's place among those of a job."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group, so that talking never waits for a GPU

    @classmethod
    def alone(cls) -> "ProcessGroup":
        return cls(best_device())

    @classmethod
    def of_process_group(cls, device: torch.device) -> "ProcessGroup":
        size = dist.get_world_size()
        return cls(device, dist.get_rank(), size, dist.new_group(backend="gloo") if size > 1 else None)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every worker's value, on every worker."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The workers' tensors added up, on the host."""
        total = tensor.to("cpu", copy=True)
        if self.size > 1:
            dist.all_reduce(total, group=self.hosts)
        return total

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Like `sum` for a host tensor, but returns at once; call the result to wait."""
        work = dist.all_reduce(tensor, group=self.hosts, async_op=True) if self.size > 1 else None

        def result() -> torch.Tensor:
            if work is not None:
                work.wait()
            return tensor

        return result

    def each(self, action: Callable[[], T]) -> list[T]:
        """Runs the action on every worker. One worker's refusal is raised on all, so that none is left waiting."""
        outcome: T | TcmError
        try:
            outcome = action()
        except TcmError as error:
            outcome = error
        results = []
        for result in self.gather(outcome):
            if isinstance(result, TcmError):
                raise result
            results.append(result)
        return results

    def on_leader(self, action: Callable[..., T], *arguments: Any) -> T:
        """Runs the action on the first worker and gives its result to all."""
        results: list[Any] = self.each(functools.partial(action, *arguments) if self.is_leader else lambda: None)
        return results[0]
