"""`tcm sweep`."""

import contextlib
import json
import math
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt, Le
from pydantic import TypeAdapter, ValidationError

from tcm_ray.cli import train
from tcm_ray.config import settings
from tcm_ray.config.sections import StageConfig, field_names
from tcm_ray.config.settings import ConfigFile, Layers
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.io.documents import explain
from tcm_ray.training.plan import Plan, make_plan, starting_model
from tcm_ray.tuning import space
from tcm_ray.tuning.history import FOLDER, TrialHistory


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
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


@dataclass(frozen=True, kw_only=True)
class SweepOptions(train.TrainOptions, SweepSettings):
    """Sweeps stage 2 with Ray Tune, into RUN/sweep. Run again, it resumes. Other options set the base config."""


def _from_file(file: ConfigFile) -> dict[str, Any]:
    given = dict(file.sweep)
    for name, value in given.items():
        if name not in field_names(SweepSettings):
            raise unknown("sweep setting", name, field_names(SweepSettings))
        if isinstance(value, dict):
            given[name] = [f"{key}={','.join(map(str, v)) if isinstance(v, list) else v}" for key, v in value.items()]
    try:
        return vars(TypeAdapter(SweepSettings).validate_python(given))
    except ValidationError as error:
        raise TcmError(f"sweep: {explain(error)}") from error


def main(command: str, arguments: list[str]) -> None:
    options, layers, base = train.resolve(SweepOptions, command, "stage2", arguments, _from_file)
    if not base.ray:
        raise TcmError("a sweep runs on Ray Tune, so it cannot take --no-ray")
    ranges = space.parse_ranges([*(options.ranges or space.usual_ranges(base)), *options.add_ranges], base)
    for point in space.extremes(ranges):
        space.applied(base, point)
    searched = space.Space(ranges, options.search, base, options.trials)
    if options.dry_run:
        train.dry_run(layers, base)
        print(f"# sweep: {searched.size} trials of stage 2 over {', '.join(ranges)}")
        return
    from tcm_ray.io import lease

    train.check_before_writing(layers, base)
    with lease.hold(base.run):
        *earlier, plan = train.get_ready(layers, base, afresh=True)
        for point in space.extremes(ranges):
            make_plan(space.applied(plan.config, point), plan.manifest, plan.start)
        if (starting_model(base) or "").startswith(storage.join(base.run, FOLDER, "")):
            raise TcmError(f"{base.init}: this sweep would overwrite its own starting model; use a new --run")
        _sweep(options, layers, [stage.config for stage in earlier], plan, searched)


def _sweep(
    options: SweepOptions, layers: Layers, earlier: list[StageConfig], plan: Plan, searched: space.Space
) -> None:
    from tcm_ray.cluster import connection, launch
    from tcm_ray.training.events import stop_on_signals
    from tcm_ray.tuning import result

    base = settings.changed(plan.config, init=starting_model(plan.config))
    if options.restart:
        storage.remove(storage.join(base.run, FOLDER))
    history = TrialHistory(base.run)
    evaluations = math.ceil((options.grace or layers.preset.grace) * base.max_steps / base.eval_every)
    grace = min(evaluations * base.eval_every, base.max_steps)
    shape: dict[str, Any] = {
        "ranges": {name: axis.model_dump() for name, axis in searched.ranges.items()},
        "search": options.search,
    }
    shape |= {"max_steps": base.max_steps, "eval_every": base.eval_every}
    with contextlib.ExitStack() as cluster:
        if earlier:
            cluster.enter_context(connection.connected(base.workers or 1))
            launch.train(earlier, layers.preset_name)
        history.claim(json.loads(json.dumps(plan.identity() | shape)))  # if it can, this refuses before Ray starts
        cluster.enter_context(connection.connected(base.workers or 1))
        if history.record.starting_score is None:  # this also computes the reference that all trials share
            metric, (score,) = launch.score_models(base, [base.init or ""])
            history.update(metric=metric, starting_score=score)
        say(f"sweep: every trial starts from {base.init} ({history.record.metric} {history.record.starting_score:.4g})")
        from tcm_ray.cluster import tuning

        with stop_on_signals() as asked:
            patience = grace if options.early_stopping else None
            tuning.run_trials(history, searched, base, patience, layers.preset_name, asked.is_set)
        if not history.record.rescored:
            numbers = result.finalists(history.record)
            models = [result.trial_generator(history, number) for number in numbers]
            _, scores = launch.score_models(base, models, result.FRESH_SEEDS)
            history.update(rescored=dict(zip(numbers, scores, strict=True)))
    winner, fresh = result.publish(history, base, searched.ranges, layers.preset_name), history.record.rescored
    beside = f"{fresh[0]:.4g}" if 0 in fresh else "diverged"
    say(f"winner: {winner}, {history.record.metric} {fresh[winner.number]:.4g} on fresh seeds")
    say(f"base settings: {beside}\n{history.folder} has best/generator, best/config.yaml, trials.csv and report.html")
