"""`tcm_ray.sweep`."""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le

from tcm_ray.api.calling import call, checked
from tcm_ray.api.training import Planned, planned, train_stages
from tcm_ray.config import values
from tcm_ray.config.config import Config, preset
from tcm_ray.config.sections import Settings, StageConfig, field_names
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.models import model_folder
from tcm_ray.training import run_folder
from tcm_ray.training.chain import Chain
from tcm_ray.training.plan import Plan, make_plan
from tcm_ray.tuning import space
from tcm_ray.tuning.history import FOLDER, STAGE, SweepRecord, Trial, TrialHistory

_USUAL_GRACE = 0.25


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """The keys under `sweep:`, which are the keyword arguments of `sweep`."""

    ranges: tuple[str, ...] = ()
    """What to sweep: NAME=LOW..HIGH or NAME=A,B,C, for any stage-2 settings. By default t_prime, rho and w_b."""
    add_ranges: tuple[str, ...] = ()
    """Ranges to sweep beside those."""
    search: space.Method = "optuna"
    """Model-based (Optuna's TPE), random, or a grid with three points to an interval."""
    trials: Annotated[int, Ge(1), Le(space.MAX_TRIALS)] = 12
    """How many, unless a grid decides. The first has the base settings."""
    early_stopping: bool = True
    grace: Annotated[float, Gt(0), Le(1)] | None = None
    """The share of --max-steps before any trial is stopped, since stage 2 can get worse before it gets better. By
    default 0.25, and 0.1 for digits."""


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` finds."""

    generator: str
    """The folder of the winner's model."""
    winner: Trial
    """Its `point` has the winning settings."""
    record: SweepRecord
    """Every trial so far, and the finalists' scores on fresh seeds."""
    results: Any
    """Tune's `ResultGrid` of the trials that this call ran, by `best_score`; None if it had none left to run."""
    folder: str


def sweep(config: Config, *, restart: bool = False, progress: bool = False, **settings: Any) -> SweepResult:
    """Searches stage 2's settings with Ray Tune, after any earlier stage that the run lacks. Called again, it resumes.

    In `ranges`, a tuple of two numbers is an interval and a list is choices: `{"t_prime": (0.5, 2), "w_b": [0.1, 1]}`.
    """
    with call(progress):
        if isinstance(config, Config):
            search_space(Chain(config, STAGE, restart, FOLDER), settings)  # before any data is prepared
        with planned(config, STAGE, restart, FOLDER) as found:
            return _sweep(found, *search_space(found.chain, settings))


def search_space(chain: Chain, settings: Settings) -> tuple[SweepSettings, space.Space]:
    """The sweep's settings, from the preset up to the call's, and the trials that they describe."""
    recorded = chain.records[STAGE].sweep if STAGE in chain.records else preset(chain.preset).sweep
    options = read_settings(recorded | chain.config.sweep | settings)
    base = chain.named().config
    if not base.ray:
        raise TcmError("a sweep runs on Ray Tune, so it cannot take --no-ray")
    ranges = space.parse_ranges([*(options.ranges or space.usual_ranges(base)), *options.add_ranges], base)
    for point in space.extremes(ranges):
        space.applied(base, point)
    return options, space.Space(ranges, options.search, base, options.trials)


def read_settings(given: Settings) -> SweepSettings:
    """Checks a `sweep:` section, whose ranges may be a mapping."""
    read = {}
    for name, value in given.items():
        if name not in field_names(SweepSettings):
            raise unknown("sweep setting", name, field_names(SweepSettings))
        if isinstance(value, Mapping):
            value = [f"{key}={_range_text(inner)}" for key, inner in value.items()]
        elif isinstance(value, str):
            value = (
                [value]
                if name.endswith("ranges")
                else None
                if value == "null"
                else values.number(name, value, name == "trials")
            )
        read[name] = value
    try:
        return checked(SweepSettings, read)
    except TcmError as error:
        raise TcmError(f"sweep: {error}") from error


def _range_text(given: Any) -> str:
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(end, int | float) for end in given):
        return f"{given[0]}..{given[1]}"
    return ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)


def _sweep(found: Planned, options: SweepSettings, searched: space.Space) -> SweepResult:
    from tcm_ray.cluster import connection, launch
    from tcm_ray.training.events import stop_on_signals
    from tcm_ray.tuning import result

    *earlier, plan = found.plans
    for point in space.extremes(searched.ranges):
        make_plan(space.applied(plan.config, point), plan.manifest, plan.start, afresh=True)
    with contextlib.ExitStack() as cluster:
        if earlier:
            cluster.enter_context(connection.connected(plan.config.workers or 1))
        train_stages(found, earlier)
        history, base = _open(found, plan, options, searched)  # if it can, this refuses before Ray starts
        cluster.enter_context(connection.connected(base.workers or 1))
        if history.record.starting_score is None:  # this also computes the reference that all trials share
            metric, (score,) = launch.score_models(base, [base.init or ""])
            history.update(metric=metric, starting_score=score)
        say(f"sweep: every trial starts from {base.init} ({history.record.metric} {history.record.starting_score:.4g})")
        from tcm_ray.cluster import tuning

        evaluations = math.ceil((options.grace or _USUAL_GRACE) * base.max_steps / base.eval_every)
        grace = min(evaluations * base.eval_every, base.max_steps) if options.early_stopping else None
        with stop_on_signals() as asked:
            results = tuning.run_trials(history, searched, base, grace, found.chain.preset, asked.is_set)
        if not history.record.rescored:
            numbers = result.finalists(history.record)
            models = [result.trial_generator(history, number) for number in numbers]
            _, scores = launch.score_models(base, models, result.FRESH_SEEDS)
            history.update(rescored=dict(zip(numbers, scores, strict=True)))
    winner = result.publish(history, base, searched.ranges, found.chain.preset)
    generator = run_folder.generator_of(storage.join(history.folder, result.BEST))
    return SweepResult(generator, winner, history.record, results, history.folder)


def _open(
    found: Planned, plan: Plan, options: SweepSettings, searched: space.Space
) -> tuple[TrialHistory, StageConfig]:
    """Claims the sweep's folder and records its settings. Trials start from its own copy of the model."""
    from tcm_ray.evaluation.features import extractor
    from tcm_ray.models.generator import Generator

    chain = found.chain
    config = plan.config
    folder = storage.join(chain.run, FOLDER)
    copy = storage.join(folder, run_folder.START)
    if config.init and config.init != copy and storage.is_inside(config.init, folder):
        raise TcmError(f"{config.init}: this sweep would overwrite its own starting model; use a new --run")
    resumes = not (config.init or chain.restart) and model_folder.holds_model(copy)
    plan = make_plan(config, plan.manifest, model=copy if resumes else plan.model, afresh=True)
    assert plan.model is not None
    if chain.restart:  # only once it is known that the new sweep can begin
        extractor(config.features, config.feature_weights, Generator.load(plan.model, "cpu").device)
        for name in {file.partition("/")[0] for file in storage.list_files(folder)} - {run_folder.START}:
            storage.remove(storage.join(folder, name))
    shape = {"ranges": {name: axis.model_dump() for name, axis in searched.ranges.items()}, "search": options.search}
    history = TrialHistory(chain.run)
    history.claim(json.loads(json.dumps(plan.identity() | shape | config.values(["max_steps", "eval_every"]))))
    if plan.model != copy:
        model_folder.copy(plan.model, copy)
    section = json.loads(json.dumps(vars(options)))
    storage.write(storage.join(folder, run_folder.SETTINGS), values.to_yaml(config, chain.preset, sweep=section))
    return history, values.changed(config, init=copy)
