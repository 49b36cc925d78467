"""What a run folder holds, and what it has recorded of each stage. Light to import."""

import contextlib
from dataclasses import dataclass
from typing import Any

from tcm_ray.config import values
from tcm_ray.config.config import USUAL_PRESET, Config
from tcm_ray.config.sections import RESOURCES, Settings, StageConfig
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.method import objectives
from tcm_ray.models import model_folder
from tcm_ray.training import commits

FINISHED = "finished.json"
SETTINGS = "config.yaml"
START = "start"
LOG = "run.json"
# In the order in which they go, so that what is left at any moment is never taken for a finished stage.
_STAGE_FILES = (FINISHED, commits.FOLDER, records.GENERATOR, records.LAST, records.METRICS, "pictures", "wandb.json")
_RUN_FILES = (LOG, records.REPORT, records.GENERATOR, "data.json", "sweep", "study")


class Completion(Document):
    """finished.json: the stage has run to its end and its generator is final."""

    steps: int


class RunLog(Document):
    """run.json: what was asked of the run over time. It also marks the folder as a run."""

    sections: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - each stage's section, as a config last gave it
    changes: tuple[dict[str, Any], ...] = ()  # to the settings of stages that had begun
    opening: str | None = None  # the last that was applied
    final: str | None = None  # the stage whose generator is the run's


def read_log(run: str) -> RunLog:
    """Reads run.json, which a new run and one of format 1 lack."""
    location = storage.join(run, LOG)
    return RunLog.read(location) if storage.exists(location) else RunLog()


def finished_steps(stage_folder: str) -> int | None:
    """The length at which a stage last finished, unless it has gone on since."""
    location = storage.join(stage_folder, FINISHED)
    return Completion.read(location).steps if storage.exists(location) else None


def generator_of(stage_folder: str) -> str:
    """Where a stage's best model is."""
    return storage.join(stage_folder, records.GENERATOR)


def has_generator(stage_folder: str) -> bool:
    """Whether a stage has a model yet."""
    return model_folder.holds_model(generator_of(stage_folder))


def has_work(stage_folder: str) -> bool:
    """Whether there is anything to resume, or to lose."""
    return has_generator(stage_folder) or bool(commits.committed(stage_folder))


def start_of(config: StageConfig) -> str | None:
    """The stage's starting model: its own copy of `init` where it has one, or else the generator before it."""
    if config.init:
        copy = storage.join(config.folder, START)
        return copy if model_folder.holds_model(copy) else config.init
    previous = config.objective.follows
    return previous and generator_of(storage.join(config.run, previous))


def publish(run: str, stage: str, is_final: bool) -> str:
    """Returns the stage's generator. The run's own is a copy of its final stage's, and follows it from then on."""
    log = read_log(run)
    source = generator_of(storage.join(run, stage))
    if not (is_final or log.final == stage):
        return source
    log.changed(final=stage).write(storage.join(run, LOG))
    model_folder.copy(source, generator_of(run))
    return generator_of(run) if is_final else source


def discard(stage_folder: str) -> None:
    """Removes what a stage has trained."""
    for name in _STAGE_FILES:
        storage.remove(storage.join(stage_folder, name))


@dataclass(frozen=True)
class StageRecord:
    """A stage's config.yaml, without the resources, which belong to the machines and not to the run."""

    preset: str
    settings: Settings
    sweep: Settings


def read_record(run: str, name: str) -> StageRecord | None:
    """The record in one of a run's folders. Locations within the run follow it, if it has been moved."""
    location = storage.join(run, name, SETTINGS)
    if not storage.exists(location):
        return None
    stored = Config.from_file(location)
    settings = {key: value for key, value in stored.settings.items() if key not in RESOURCES}
    was = f"{settings.get('run')}/"
    for key in ("data", "init", "feature_weights"):
        if (settings.get(key) or "").startswith(was):
            settings[key] = storage.join(run, settings[key].removeprefix(was))
    if settings.get("features") == "random":  # format 1 recorded weights that it did not use
        settings["feature_weights"] = None
    return StageRecord(stored.preset or USUAL_PRESET, settings | {"run": run}, stored.sweep)


def write_record(config: StageConfig, preset: str) -> None:
    """Writes a stage's config.yaml."""
    storage.write(storage.join(config.folder, SETTINGS), values.to_yaml(config, preset))


def check_is_ours(run: str) -> None:
    """Refuses a folder that is no run, but has files where a run would write. Other files may lie beside a run."""
    if storage.exists(run):
        raise TcmError(f"{run}: is a file; --run is a folder")
    if storage.exists(storage.join(run, LOG)) and b'"opening"' in storage.read(storage.join(run, LOG), length=1 << 24):
        return
    stages = objectives.stages()
    taken = [name for name in _RUN_FILES if storage.exists(storage.join(run, name))]
    for name in (*_RUN_FILES, *stages):
        taken += [f"{name}/{file}" for file in storage.list_files(storage.join(run, name))]
    for stage in stages:  # a stage may be given by importing its generator
        with contextlib.suppress(TcmError):
            model_folder.read_info(generator_of(storage.join(run, stage)))
            taken = [name for name in taken if not name.startswith(f"{stage}/{records.GENERATOR}/")]
    taken = [name for name in taken if not storage.name(name).startswith(storage.PARTIAL)]
    beside = [SETTINGS] if storage.exists(storage.join(run, SETTINGS)) else []  # as in a sweep's best/
    if taken and not any(_is_a_record(run, name) for name in taken + beside):
        raise TcmError(f"{run}: is not a run folder, and its {taken[0]} could be overwritten; use a new --run")


def _is_a_record(run: str, name: str) -> bool:
    """Whether a run wrote this file. Those of format 1 have no run.json."""
    marks = {SETTINGS: b"\nstudent_freedom:", commits.NAME: b'"identity"', "sweep.json": b'"identity"'}
    mark = (marks | {"data.json": b'"exact"'}).get(storage.name(name))
    return mark is not None and mark in storage.read(storage.join(run, name), length=1 << 24)
