"""`tcm study`."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Le

from tcm_ray.api import dry_run
from tcm_ray.cli import train
from tcm_ray.config import values
from tcm_ray.config.sections import Count, FeatureName
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say, show
from tcm_ray.models.spec import BUILT_IN
from tcm_ray.training.chain import anchored, run_of


@dataclass(frozen=True, kw_only=True)
class StudyOptions(train.TrainOptions):
    """Tests the paper's claims, into RUN/study. Run again, it resumes. Other options set stage 2's base config."""

    repeats: Annotated[int, Ge(1), Le(20)] = 3
    """Training seeds for the comparison of stage 2 with more of stage 1, from --seed up."""
    other_widths: tuple[Count, ...] | None = None
    """Widths at which that comparison is made again. By default half of --width."""
    parts: tuple[Literal["ablations", "noise"], ...] = ("ablations", "noise")
    """What follows the comparison."""
    second_features: FeatureName = "resnet"
    """A second feature space, which has no part in any choice."""
    second_feature_weights: str | None = None
    samples: Annotated[int, Ge(2), Le(1_000_000)] | None = None
    """For each reported score. By default --eval-samples."""
    at_once: Annotated[int, Ge(1), Le(256)] = 1
    """With --no-ray, how many runs train side by side. Small networks make better use of cores that way."""


def main(command: str, arguments: list[str]) -> None:
    options, config, _ = train.resolve(StudyOptions, command, "stage2", arguments)
    base = config.stage("stage2")
    base = values.changed(base, **anchored(vars(base)) | {"run": run_of(config, "stage2")})
    widths = (base.width, *((base.width // 2,) if options.other_widths is None else options.other_widths))
    if base.init:
        raise TcmError("a study trains its own starting models, one for each seed, so it cannot take --init")
    if options.at_once > 1 and base.ray:
        raise TcmError("--at-once needs --no-ray; on Ray, each run has all the --workers in turn")
    if options.second_features == base.features:
        raise TcmError(f"--second-features must differ from --features, which is {base.features}")
    if base.backbone not in BUILT_IN and options.other_widths != ():
        raise TcmError(f"a {base.backbone} has no width to vary; pass --other-widths with nothing after it")
    if options.dry_run:
        show("\n".join(dry_run.describe(config, "stage2", True, "study")))
        lineages = options.repeats * len(set(widths))
        show(f"# study: each earlier stage {lineages} times, and stage 2's cost about {2 * lineages + 30} times")
        return
    from tcm_ray.cluster import connection
    from tcm_ray.evaluation import records, weights
    from tcm_ray.io import lease
    from tcm_ray.training import plan, run_data, run_folder

    run_data.is_prepared(base)
    run_folder.check_is_ours(base.run)
    second_weights = weights.anchored(options.second_feature_weights)
    weights.locate(base.features, base.feature_weights)
    weights.locate(options.second_features, second_weights)
    with contextlib.ExitStack() as stack:
        stack.enter_context(lease.hold(base.run))
        if base.ray:
            stack.enter_context(connection.connected(base.workers or 1))
        with run_data.ready(base, functools.partial(connection.decoding_pool, base.ray)) as shards:
            base = values.changed(base, data=shards.folder)
        for width in widths:
            plan.new_backbone(values.changed(base, width=width), shards.manifest.size, shards.manifest.channels, 0)
        from tcm_ray.study import design, report, runners, tasks

        runner: design.Runner = functools.partial(runners.in_turn, base)
        if options.at_once > 1:
            runner = stack.enter_context(runners.side_by_side(options.at_once))
        scoring = tasks.Scoring(base, options.second_features, second_weights, options.samples or base.eval_samples)
        seeds = range(base.seed, base.seed + options.repeats)
        study = design.Study(config, base, list(dict.fromkeys(widths)), seeds, scoring, runner)
        if options.restart:
            runner([scoring.identities])  # nothing is discarded for a study that cannot be scored
            storage.remove(study.folder)
        parts = {"ablations": study.ablate, "noise": study.explain_noise}
        for part in (study.compare, *(parts[name] for name in options.parts)):
            part()
            report.publish(study)
    say(f"{study.folder} has {records.REPORT} and {report.TABLES}")
