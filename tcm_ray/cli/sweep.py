"""`tcm sweep`."""

from dataclasses import dataclass

from tcm_ray.api import dry_run
from tcm_ray.api.sweeping import SweepSettings, search_space, sweep
from tcm_ray.cli import train
from tcm_ray.config.sections import field_names
from tcm_ray.io.console import say, show
from tcm_ray.training.chain import Chain
from tcm_ray.tuning.history import FOLDER, STAGE


@dataclass(frozen=True, kw_only=True)
class SweepOptions(train.TrainOptions, SweepSettings):
    """Sweeps stage 2 with Ray Tune, into RUN/sweep. Run again, it resumes. Other options set the base config."""


def main(command: str, arguments: list[str]) -> None:
    options, config, typed = train.resolve(SweepOptions, command, STAGE, arguments)
    settings = {name: typed[name] for name in typed.keys() & field_names(SweepSettings)}
    if options.dry_run:
        _, space = search_space(Chain(config, STAGE, options.restart, FOLDER), settings)
        show("\n".join(dry_run.describe(config, STAGE, options.restart, FOLDER)))
        show(f"# sweep: {space.size} trials of stage 2 over {', '.join(space.ranges)}")
        return
    found = sweep(config, restart=options.restart, progress=True, **settings)
    fresh = found.record.rescored
    beside = f"{fresh[0]:.4g}" if 0 in fresh else "diverged"
    say(f"winner: {found.winner}, {found.record.metric} {fresh[found.winner.number]:.4g} on fresh seeds")
    say(f"base settings: {beside}\n{found.folder} has best/generator, best/config.yaml, trials.csv and report.html")
