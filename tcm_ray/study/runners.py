"""Two ways to get through a round of tasks: in turn on one process group, or side by side on this machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tcm_ray.cluster import launch
from tcm_ray.config.sections import StageConfig
from tcm_ray.data import manifest
from tcm_ray.io import fences, storage
from tcm_ray.io.console import say, shown
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.parallel import cores, local_pool
from tcm_ray.study.design import Runner
from tcm_ray.training.events import Event, Events, Note

Task = Callable[[ProcessGroup, Events], Any]


def in_turn(config: StageConfig, tasks: Sequence[Task]) -> list[Any]:
    """Runs the tasks one after another, each on all the workers."""

    def work(group: ProcessGroup, events: Events) -> list[Any]:
        return [task(group, events) for task in tasks]

    if not tasks:
        return []
    paths = [storage.join(config.data or "", manifest.NAME), config.run]
    limits: dict[str, Any] = {"least_workers": config.min_workers, "max_failures": config.max_failures}
    return launch.run_distributed(work, config.ray, config.workers, paths, **limits)


def _alone(task: Task, threads: int, guards: dict[str, fences.Guard]) -> Any:
    def emit(event: Event) -> None:
        if isinstance(event, Note) and event.text.startswith("study"):
            say(event.text)

    fences.adopt(guards)
    torch.set_num_threads(threads)
    with shown():
        return task(ProcessGroup.alone(), Events(emit))


@contextmanager
def side_by_side(processes: int) -> Iterator[Runner]:
    """A runner that gives each task a process of its own."""

    def run(tasks: Sequence[Task]) -> list[Any]:
        jobs = [
            pool.submit(_alone, task, max(cores() // min(processes, len(tasks)), 1), fences.current()) for task in tasks
        ]
        return [job.result() for job in jobs]

    with local_pool(processes) as pool:
        yield run
