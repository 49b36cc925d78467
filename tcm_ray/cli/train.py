"""`tcm train`, and the command of each stage."""

import argparse
import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from tcm_ray.api import dry_run
from tcm_ray.api.training import train
from tcm_ray.cli.parsing import parse
from tcm_ray.config import values
from tcm_ray.config.config import USUAL_PRESET, Config, preset_settings
from tcm_ray.config.sections import SETTING_NAMES, SharedSettings, StageSettings
from tcm_ray.io.console import say, show
from tcm_ray.models import model_folder
from tcm_ray.training.chain import last_stage


@dataclass(frozen=True, kw_only=True)
class TrainOptions(StageSettings, SharedSettings):
    """Trains, or resumes from what the run has recorded. The defaults shown are those of --preset and --config."""

    preset: str = USUAL_PRESET
    """digits, small, cifar10, imagenet64-s or imagenet64-xl."""
    config: str | None = None
    """A YAML file of settings. By default the one in TCM_CONFIG."""
    restart: bool = False
    """Discard what the run folder has of this stage, or with `train` of every stage, and begin again."""
    dry_run: bool = False
    """Print the settings, memory and estimated time, and change nothing."""


def resolve[T: TrainOptions](
    kind: type[T], command: str, stage: str | None, flags: list[str]
) -> tuple[T, Config, dict[str, Any]]:
    """The parsed options; the config that they make; and those of the command's own options that were typed."""
    first = argparse.ArgumentParser(prog=f"tcm {command}", add_help=False, allow_abbrev=False)
    first.add_argument("--preset")
    first.add_argument("--config", default=os.environ.get("TCM_CONFIG") or None)
    chosen, _ = first.parse_known_args(flags)
    config = (Config.from_file(chosen.config) if chosen.config else Config()).changed(preset=chosen.preset)
    preset = config.preset or USUAL_PRESET
    stage = stage or last_stage(config)
    shown = values.validated(preset_settings(preset, stage) | config.given(stage)).values(SETTING_NAMES)
    options = parse(kind, command, flags, kind(**shown, preset=preset, config=chosen.config))
    # A flag counts even where it repeats the preset, since the run may have recorded something else.
    names = {flag.partition("=")[0][2:].replace("-", "_") for flag in flags if flag.startswith("--")}
    typed = {name: value for name, value in vars(options).items() if name in names or f"no_{name}" in names}
    settings = values.typed({name: typed.pop(name) for name in typed.keys() & SETTING_NAMES})
    return options, dataclasses.replace(config, flags=settings), typed


def main(command: str, arguments: list[str]) -> None:
    stage = None if command == "train" else command
    options, config, _ = resolve(TrainOptions, command, stage, arguments)
    if options.dry_run:
        show("\n".join(dry_run.describe(config, stage, options.restart)))
        return
    result = train(config, stage, restart=options.restart, progress=True)
    step = (model_folder.read_info(result.generator).score or {}).get("stage_step")
    say(f"report: {result.report}\nbest generator (step {step}): {result.generator}")
