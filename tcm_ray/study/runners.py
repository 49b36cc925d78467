"""Two ways to get through a round of tasks: in turn on one team, or side by side on this machine."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from tcm_ray import storage
from tcm_ray.cluster import launch
from tcm_ray.config import Config
from tcm_ray.console import say
from tcm_ray.data import manifest
from tcm_ray.parallel import cores, local_pool
from tcm_ray.study.design import Runner
from tcm_ray.team import Team
from tcm_ray.training.events import Channel, Event, Note

Task = Callable[[Team, Channel], Any]


def in_turn(config: Config, tasks: Sequence[Task]) -> list[Any]:
    def work(team: Team, channel: Channel) -> list[Any]:
        return [task(team, channel) for task in tasks]

    if not tasks:
        return []
    paths = [storage.join(config.data or "", manifest.NAME), config.run]
    limits: dict[str, Any] = {"least_workers": config.min_workers, "max_failures": config.max_failures}
    return launch.run_on_team(work, config.ray, config.workers, paths, **limits)


def _alone(task: Task, threads: int) -> Any:
    def tell(event: Event) -> None:
        if isinstance(event, Note) and event.text.startswith("study"):
            say(event.text)

    torch.set_num_threads(threads)
    return task(Team.alone(), Channel(tell))


@contextmanager
def side_by_side(processes: int) -> Iterator[Runner]:
    def run(tasks: Sequence[Task]) -> list[Any]:
        jobs = [pool.submit(_alone, task, max(cores() // min(processes, len(tasks)), 1)) for task in tasks]
        return [job.result() for job in jobs]

    with local_pool(processes) as pool:
        try:
            yield run
        except BaseException:  # the others could run for hours; they resume from their checkpoints
            for process in multiprocessing.active_children():
                process.kill()
            raise
