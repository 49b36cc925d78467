"""`tcm_ray.train`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tcm_ray.api.calling import call
from tcm_ray.config.config import Config
from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import records, weights
from tcm_ray.io import lease, storage
from tcm_ray.io.console import say
from tcm_ray.models import model_folder
from tcm_ray.training import checks, run_data, run_folder
from tcm_ray.training.chain import Chain, Link, last_stage, run_of
from tcm_ray.training.opening import INCOMING, Opening
from tcm_ray.training.plan import Plan
from tcm_ray.training.starts import Starts


@dataclass(frozen=True)
class TrainResult:
    """What `train` leaves."""

    generator: str
    """The folder of the best model, for `Generator.load`, `evaluate` and `serve`."""
    metrics: dict[str, Any]
    """The last row of the last stage's metrics.jsonl."""
    run: str
    report: str


def train(config: Config, stage: str | None = None, *, restart: bool = False, progress: bool = False) -> TrainResult:
    """Trains every stage that the run still lacks, or one stage after any that it needs. Called again, it resumes.

    `restart` discards those stages and begins them again. Ctrl-C saves a checkpoint before it raises.
    """
    with call(progress), planned(config, stage, restart) as found:
        chain = found.chain
        train_stages(found, found.plans)
        generator = run_folder.publish(chain.run, chain.last, is_final=stage is None)
        rows = records.read_rows(storage.join(chain.run, chain.last))
        return TrainResult(generator, rows[-1] if rows else {}, chain.run, storage.join(chain.run, records.REPORT))


@dataclass(frozen=True)
class Planned:
    """A call that has passed its checks, with its data ready."""

    chain: Chain
    links: list[Link]
    plans: list[Plan]
    starts: Starts


@contextlib.contextmanager
def planned(config: Config, stage: str | None, restart: bool, record_in: str | None = None) -> Iterator[Planned]:
    """Takes the run's lease for the block, and checks the call against what the run holds."""
    from tcm_ray.cluster.connection import decoding_pool

    if not isinstance(config, Config):
        raise TcmError(f"expected a tcm_ray.Config, such as Config.from_preset('small', ...), not {config!r:.80}")
    run = run_of(config, stage or last_stage(config))
    run_folder.check_is_ours(run)
    with lease.hold(run), Starts() as starts:
        chain = Chain(config, stage, restart, record_in)
        links = chain.links(starts.describe)
        last = links[-1].config
        run_data.is_prepared(last)
        for link in links:
            if not link.is_finished or link is links[-1]:
                check_needs(link.config)
        model = starts.of(links[0], chain.folder_of(links[0]))
        with run_data.ready(last, functools.partial(decoding_pool, last.ray)) as shards:
            plans = checks.plan_chain(chain, links, shards.folder, shards.manifest, model)
        yield Planned(chain, links, plans, starts)


def check_needs(config: StageConfig) -> None:
    """Finds missing feature weights, or a missing login, before any data is prepared."""
    from tcm_ray.cluster import tracking

    weights.locate(config.features, config.feature_weights)
    if config.wandb:
        tracking.check_login()


def train_stages(found: Planned, plans: list[Plan]) -> None:
    """Trains those of the plans that have steps left."""
    from tcm_ray.cluster import launch

    opening = Opening.of(found.chain, found.links, plans)
    finished = {link.config.stage for link in found.links if link.is_finished}
    if all(plan.config.stage in finished for plan in plans):
        if opening.new_mid_times:
            opening.apply()
        for plan in plans:
            say(f"{plan.config.stage}: finished already; raise --max-steps to go on")
        return
    incoming = storage.join(opening.run, INCOMING)
    try:
        if opening.model and opening.model in found.starts.imported.values():  # to where every node can read it
            model_folder.copy(opening.model, incoming)
            opening = dataclasses.replace(opening, model=incoming)
        launch.train([plan.config for plan in plans], opening)
    finally:
        with contextlib.suppress(TcmError):
            storage.remove(incoming)
