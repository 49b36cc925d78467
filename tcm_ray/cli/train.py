"""`tcm pretrain`, `tcm stage1` and `tcm stage2`."""

import argparse
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from tcm_ray.cli.parsing import parse
from tcm_ray.config import settings
from tcm_ray.config.sections import RunSettings, StageConfig, StageName, StageSettings
from tcm_ray.config.settings import SETTING_NAMES, ConfigFile, Layers
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.models import model_folder
from tcm_ray.training.plan import Plan, finished_steps


@dataclass(frozen=True, kw_only=True)
class TrainOptions(StageSettings, RunSettings):
    """Trains one stage, resuming it if it has begun. The defaults shown are those of --preset and --config."""

    preset: str = "digits"
    """digits, small, cifar10, imagenet64-s or imagenet64-xl."""
    config: str | None = None
    """A YAML file of settings. By default the one in TCM_CONFIG."""
    restart: bool = False
    """Discard what this stage has in the run folder, and begin again."""
    dry_run: bool = False
    """Print the settings, memory and estimated time, and change nothing."""


AnyOptions = TypeVar("AnyOptions", bound=TrainOptions)


def resolve[AnyOptions: TrainOptions](
    kind: type[AnyOptions],
    command: str,
    stage: StageName,
    flags: list[str],
    own_defaults: Callable[[ConfigFile], dict[str, Any]] = lambda file: {},
) -> tuple[AnyOptions, Layers, StageConfig]:
    first = argparse.ArgumentParser(prog=f"tcm {command}", add_help=False, allow_abbrev=False)
    first.add_argument("--preset")
    first.add_argument("--config", default=os.environ.get("TCM_CONFIG") or None)
    chosen, _ = first.parse_known_args(flags)
    file = ConfigFile.read(storage.absolute(chosen.config)) if chosen.config else ConfigFile()
    layers = Layers(chosen.preset or file.preset or "digits", file)
    base = layers.before_flags(stage)
    defaults = {name: getattr(base, name) for name in SETTING_NAMES} | own_defaults(file)
    options = parse(kind, command, flags, kind(**defaults, preset=layers.preset_name, config=chosen.config))
    return (
        options,
        layers,
        _anchored(settings.changed(base, **{name: getattr(options, name) for name in SETTING_NAMES})),
    )


def _anchored(config: StageConfig) -> StageConfig:
    """With absolute locations, since workers have another working directory."""
    from tcm_ray.data import named
    from tcm_ray.evaluation.weights import anchored

    places = {"run": storage.absolute(config.run)}
    if "/runtime_resources/working_dir_files/" in places["run"]:  # Ray deletes a job's uploaded folder afterwards
        places["run"] = storage.absolute(Path.home() / config.run)
        say(f"the job's working directory is temporary, so the run folder is {places['run']}")
    if config.data and not named.is_named(config.data):
        places["data"] = storage.absolute(config.data)
    if config.init:
        places["init"] = storage.absolute(config.init)
    return settings.changed(config, **places, feature_weights=anchored(config.feature_weights))


def main(command: str, arguments: list[str]) -> None:
    options, layers, config = resolve(TrainOptions, command, cast(StageName, command), arguments)
    if options.dry_run:
        dry_run(layers, config)
        return
    from tcm_ray.cluster import launch
    from tcm_ray.evaluation import records
    from tcm_ray.io import lease
    from tcm_ray.training import stages

    check_before_writing(layers, config)
    with lease.hold(config.run):
        configs = [plan.config for plan in get_ready(layers, config, options.restart)]
        if options.restart:
            stages.discard(config)
        if (finished_steps(config.folder) or 0) >= config.max_steps:
            say(f"{config.stage}: finished already; raise --max-steps to go on")
        else:
            launch.train(configs, layers.preset_name)
    generator = storage.join(config.folder, records.GENERATOR)
    step = (model_folder.read_info(generator).score or {}).get("stage_step")
    say(f"report: {storage.join(config.run, records.REPORT)}\nbest generator (step {step}): {generator}")


def check_before_writing(layers: Layers, config: StageConfig) -> None:
    from tcm_ray.cluster import tracking
    from tcm_ray.evaluation import weights
    from tcm_ray.training import stages

    stages.stages_to_train(layers, config)
    stages.prepared_folder(config)
    if config.init:
        model_folder.read_info(config.init)
    weights.locate(config.features, config.feature_weights)
    if config.wandb:
        tracking.check_login()


def get_ready(layers: Layers, config: StageConfig, afresh: bool) -> list[Plan]:
    """The stages to train, checked, with their data prepared. `afresh` ignores what the last one has already."""
    from tcm_ray.cluster.connection import decoding_pool
    from tcm_ray.training import stages

    shards = stages.ready_data(config, functools.partial(decoding_pool, config.ray))
    return stages.plan_stages(stages.stages_to_train(layers, config), shards, afresh)


def dry_run(layers: Layers, config: StageConfig) -> None:
    from tcm_ray.data import manifest, prepare
    from tcm_ray.data.shards import Shards
    from tcm_ray.training import commits, forecast, plan, stages

    print(settings.to_yaml(config, layers.preset_name).decode(), end="")
    configs, specs = [config], None
    try:
        configs = stages.stages_to_train(layers, config)
        if storage.exists(storage.join(folder := stages.prepared_folder(config), manifest.NAME)):
            specs = [planned.info.backbone for planned in stages.plan_stages(configs, Shards(folder))]
    except TcmError as error:
        print(f"# this would be refused: {error}")
    if specs is None:
        size = config.size or prepare.usual_size([config.data or ""])
        print(f"# no plan with prepared data: taking {size}×{size} RGB images without classes")
        spec = model_folder.read_info(config.init).backbone if config.init else plan.new_backbone(config, size, 3, 0)
        specs = [spec] * len(configs)
    for stage, spec in zip(configs, specs, strict=True):
        done = next((int(storage.name(folder).split("-")[1]) for folder in commits.committed(stage.folder)), 0)
        print("\n".join(f"# {stage.stage} {line}" for line in forecast.describe(stage, spec, done)))
