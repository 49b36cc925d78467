"""Trains stages, in this process or on Ray, and shows and records their events."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tcm_ray.cluster import tracking
from tcm_ray.cluster.connection import connected
from tcm_ray.config.sections import StageConfig
from tcm_ray.data import manifest
from tcm_ray.io import lease, storage
from tcm_ray.models import model_folder
from tcm_ray.reports.run import write_report
from tcm_ray.training.events import Display, Event, Events, Finished, Logged, stop_on_signals
from tcm_ray.training.opening import Opening

if TYPE_CHECKING:
    from tcm_ray.runtime.distributed import ProcessGroup

_REPORT_INTERVAL_SECONDS = 300


@contextlib.contextmanager
def recording(group: str) -> Iterator[Callable[[Event], None]]:
    """Keeps a run's report and its W&B mirror up to date."""
    tracker = tracking.Tracker(group)
    reported = time.monotonic()

    def on_event(event: Event) -> None:
        nonlocal reported
        overdue = time.monotonic() - reported > _REPORT_INTERVAL_SECONDS
        if isinstance(event, Finished) or (isinstance(event, Logged) and event.pictures and overdue):
            write_report(event.config.run)
            reported = time.monotonic()
        tracker(event)

    with contextlib.closing(tracker):
        yield on_event


def train_function(
    configs: Sequence[StageConfig], opening: Opening | None, group: "ProcessGroup", events: Events
) -> None:
    """What each worker runs. The driver need not import torch."""
    from tcm_ray.training import loop

    loop.train(configs, group, events, opening)


def run_distributed[T](
    function: Callable[["ProcessGroup", Events], T],
    use_ray: bool,
    workers: int | None,
    paths: list[str],
    on_event: Callable[[Event], None] = lambda event: None,
    least_workers: int | None = None,
    max_failures: int = 3,
) -> T:
    """Runs a function on Ray's workers or in this process. `paths` are files that every worker must see."""
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(contextlib.closing(Display()))
        if use_ray:
            stack.enter_context(connected(workers or least_workers or 1))

        def emit(event: Event) -> None:
            display(event)
            on_event(event)

        events = Events(emit, stack.enter_context(stop_on_signals()).is_set)
        if not use_ray:
            from tcm_ray.runtime.distributed import ProcessGroup

            return function(ProcessGroup.alone(), events)
        from tcm_ray.cluster import capacity, distributed_job

        request = capacity.request(capacity.node_groups(), workers, least_workers)
        return distributed_job.run(function, request, events, paths, max_failures)


def train(configs: Sequence[StageConfig], opening: Opening) -> None:
    """Trains stages, all on one set of workers. The caller holds the run's lease."""
    last = configs[-1]
    paths = [storage.join(last.run, lease.NAME), storage.join(last.data or "", manifest.NAME)]
    paths += [storage.join(opening.model, model_folder.CONFIG)] if opening.model else []
    with recording(storage.name(last.run)) as on_event:
        function = functools.partial(train_function, configs, opening)
        run_distributed(function, last.ray, last.workers, paths, on_event, last.min_workers, last.max_failures)


def score_models(config: StageConfig, models: list[str], first_seed: int | None = None) -> tuple[str, list[float]]:
    """The metric's name and each model's score, taken as training takes it, or on other seeds."""

    def score(group: "ProcessGroup", events: Events) -> tuple[str, list[float]]:
        from tcm_ray.data.shards import Shards
        from tcm_ray.evaluation.features import extractor
        from tcm_ray.evaluation.scorer import CHOOSING_SEEDS, Scorer
        from tcm_ray.models.generator import Generator

        features = extractor(config.features, config.feature_weights, group.device)
        scorer = Scorer(Shards(config.data or "", config.cache_gb), [features], group, on_progress=events.progress)
        generators = (Generator.load(model, group.device) for model in models)
        seed = CHOOSING_SEEDS if first_seed is None else first_seed
        return scorer.metric, [scorer.of_generator(g, config.eval_samples, 1, seed)[scorer.metric] for g in generators]

    paths = [storage.join(model, model_folder.CONFIG) for model in models]
    return run_distributed(score, config.ray, config.workers, paths, least_workers=config.min_workers)
