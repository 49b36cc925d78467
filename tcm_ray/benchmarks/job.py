"""A whole job on Ray beside the bare step, and two DDP workers beside two independent ones."""

import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Iterator

import numpy as np

from tcm_ray.benchmarks import Inputs, Result, fixtures
from tcm_ray.cluster import connection, launch
from tcm_ray.config import values
from tcm_ray.config.sections import StageConfig
from tcm_ray.data.loader import Batch
from tcm_ray.data.shards import Shards
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training import loop
from tcm_ray.training.events import Event, Events, Logged
from tcm_ray.training.plan import make_plan

_STEPS = 10
_ROUNDS = 3


def _bare_rate(config: StageConfig, group: ProcessGroup, steps: int) -> float:
    """Images a second with one batch held in memory, and nothing logged or saved."""
    shards = Shards(config.data or "")
    stepper = loop.make_stepper(make_plan(config, shards.manifest), group)
    rows = np.array_split(np.arange(config.batch), group.size)[group.rank]
    batch = Batch(rows, *shards.rows(0, len(rows)))
    numbers = itertools.count()
    for count in (2, steps):
        started = time.perf_counter()
        [stepper(next(numbers), batch) for _ in range(count)][-1].gradient_norm.item()
    return steps * config.batch / (time.perf_counter() - started)


def _steady_rate(config: StageConfig, group: ProcessGroup, events: Events) -> tuple[float, float]:
    """The loop from its first checkpoint to its last before the evaluation, between two timings of the bare step."""
    logged = {}

    def emit(event: Event) -> None:
        events.emit(event)
        if isinstance(event, Logged):
            logged[event.row["step"]] = time.perf_counter()

    before = _bare_rate(config, group, 2 * _STEPS)
    loop.train([config], group, dataclasses.replace(events, emit=emit))
    first = min(logged)
    last = config.max_steps - 1
    whole = (last - first) * config.batch / (logged[last] - logged[first])
    return whole, statistics.fmean([before, _bare_rate(config, group, 2 * _STEPS)])


def _two_workers(config: StageConfig, group: ProcessGroup, events: Events) -> tuple[float, float]:
    together = []
    apart = []
    for _ in range(_ROUNDS):
        together.append(_bare_rate(values.changed(config, batch=2 * config.batch), group, _STEPS))
        apart.append(sum(group.gather(_bare_rate(config, ProcessGroup(group.device), _STEPS))))
    return statistics.median(together), statistics.median(apart)


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the rates of whole jobs."""
    data = fixtures.shards(inputs.scratch, None, 5000)
    config = values.changed(
        fixtures.preset("small", "pretrain"),
        data=data,
        run=f"{inputs.scratch}/run",
        batch=64,
        max_steps=7 * _STEPS + 1,
        log_every=_STEPS,
        checkpoint_every=3 * _STEPS,
        eval_samples=2,
    )
    with connection.connected(2):
        for name, function, workers in (("steady-rate", _steady_rate, 1), ("two-workers", _two_workers, 2)):
            if name in inputs.names:
                ours, baseline = launch.run_distributed(functools.partial(function, config), True, workers, [])
                yield Result(name, ours, baseline, "images/s")
