"""The stages that a call goes through, each with its settings: those recorded, and over them those asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tcm_ray.config import values
from tcm_ray.config.config import USUAL_PRESET, Config, preset, preset_settings
from tcm_ray.config.sections import RESOURCES, SHARED, DataSection, Settings, StageConfig, field_names
from tcm_ray.data import named
from tcm_ray.errors import TcmError, unknown
from tcm_ray.evaluation import weights
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.method import objectives
from tcm_ray.method.objectives.base import OBJECTIVES
from tcm_ray.models import importers
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.training import run_folder
from tcm_ray.training.run_folder import StageRecord

_FIRST_STAGE_SETTINGS = ("init", "init_step", "fine_tune")
_ONE_FOR_ALL_STAGES = ("run", "data", "size", "exact", "ray", "workers", "min_workers", "max_failures")


@dataclass(frozen=True)
class Link:
    """One stage of a chain."""

    config: StageConfig
    before: StageConfig  # as it was recorded, or as the preset has it
    given: Settings  # what the call sets for it
    recorded: bool
    discarded: bool

    @property
    def is_finished(self) -> bool:
        done = None if self.discarded else run_folder.finished_steps(self.config.folder)
        return (done or 0) >= self.config.max_steps

    @property
    def changes(self) -> Settings:
        """What the call sets to something else than it was."""
        return {
            name: value for name, value in self.config.values(self.given).items() if value != getattr(self.before, name)
        }


def run_of(config: Config, stage: str) -> str:
    """The run folder, as every process sees it."""
    typed = config.given(stage).get("run") or f"runs/{config.preset or USUAL_PRESET}"
    run = storage.absolute(typed)
    if "/runtime_resources/working_dir_files/" in run:  # Ray deletes a job's uploaded folder afterwards
        run = storage.absolute(Path.home() / typed)
        say(f"the job's working directory is temporary, so the run folder is {run}")
    return run


def anchored(settings: Settings) -> Settings:
    """With absolute locations, since workers have another working directory."""
    ways: dict[str, Callable[[str], str | None]] = {
        "data": lambda data: data if named.is_named(data) else storage.absolute(data),
        "init": importers.anchored,
        "feature_weights": weights.anchored,
    }
    return settings | {name: way(settings[name]) for name, way in ways.items() if settings.get(name)}


def last_stage(config: Config) -> str:
    """The latest stage that the preset or the config has a section for."""
    return max([*preset(config.preset or USUAL_PRESET).stages, *config.stages], key=objectives.stages().index)


class Chain:
    """A call that names one stage, or with `stage` None all of them.

    `record_in` is the folder that has the named stage's record, where that is not its own.
    """

    def __init__(self, config: Config, stage: str | None, restart: bool = False, record_in: str | None = None) -> None:
        if stage and stage not in objectives.stages():
            raise unknown("stage", stage, objectives.stages())
        self.config = config
        self.last = stage or last_stage(config)
        self.run = run_of(config, self.last)
        self.names_all = stage is None
        self.restart = restart
        self.has_own_folder = record_in is None
        self._last_folder = record_in
        self.log = run_folder.read_log(self.run)
        found = {
            name: self._record(name, record_in if record_in and name == self.last else name)
            for name in objectives.stages()
        }
        self.records = {name: record for name, record in found.items() if record}
        if self.names_all:
            self.last = max([self.last, *self.records], key=objectives.stages().index)
        self._origin = self._branched_from()
        known = [self.records[name] for name in objectives.chain(self.last) if name in self.records]
        self.preset = config.preset or next((r.preset for r in [*reversed(known), self._origin] if r), USUAL_PRESET)

    def folder_of(self, link: Link) -> str:
        """Where a stage's record and its copy of the starting model are."""
        stage = link.config.stage
        return storage.join(self.run, (stage == self.last and self._last_folder) or stage)

    def _names_a_source(self) -> bool:
        return bool(self.config.preset or self.config.is_file)

    def _discards(self, stage: str) -> bool:
        return self.restart and (self.names_all or stage == self.last)

    def _record(self, stage: str, name: str) -> StageRecord | None:
        """With nothing to resume, a call that names a preset or a file begins from that."""
        resumes = not self._discards(stage) and (name != stage or run_folder.has_work(storage.join(self.run, name)))
        return run_folder.read_record(self.run, name) if resumes or not self._names_a_source() else None

    def _branched_from(self) -> StageRecord | None:
        """The record of another run's stage whose model a new run starts from, and whose data it then needs."""
        given = anchored(self.config.given(self.last))
        if self.records or self._names_a_source() or "data" in given or not given.get("init"):
            return None
        stage_folder = storage.parent(given["init"])
        if storage.name(stage_folder) not in objectives.stages():
            return None
        return run_folder.read_record(storage.parent(stage_folder), storage.name(stage_folder))

    def _before(self, stage: str) -> Settings:
        usual = preset_settings(self.preset, stage)
        if record := self.records.get(stage):
            if record.preset != self.preset and self.config.preset and stage == self.last:
                raise TcmError(
                    f"{self.run}/{stage}: was begun with the preset {record.preset}, not {self.preset}; leave the "
                    "preset out to resume it, or use a new --run or --restart"
                )
            kept = {name: usual[name] for name in (*RESOURCES, "train_earlier")}
            forgotten = {"earlier_rates": ()} if self._discards(stage) else {}
            return vars(StageConfig(stage=stage)) | kept | record.settings | forgotten
        lenders = [self.records[name] for name in objectives.chain(stage) if name in self.records]
        lent = [(record, SHARED) for record in lenders if record.preset == self.preset]
        for record, names in [(self._origin, field_names(DataSection)), *lent]:
            usual |= {name: value for name, value in (record.settings if record else {}).items() if name in names}
        return anchored(usual) | {"run": self.run}

    def _link(self, stage: str, given: Settings, inherited: Settings | None = None) -> Link:
        before = values.validated(self._before(stage))
        given = anchored(given)
        config = values.changed(before, **(inherited or {}) | given | {"run": self.run})
        given.pop("run", None)
        return Link(config, before, given, stage in self.records, self._discards(stage))

    def named(self) -> Link:
        """The last stage, as if the call trained no other."""
        return self._link(self.last, self._without_switches(self.last, self.config.given(self.last)))

    def _without_switches(self, stage: str, given: Settings) -> Settings:
        """When all stages are named, a switch such as `distill` goes to the one that has it."""
        theirs = {kind.switch for kind in OBJECTIVES if kind.stage != stage} if self.names_all else set()
        return {name: value for name, value in given.items() if name not in theirs}

    def links(self, describe: Callable[[str], ModelInfo]) -> list[Link]:
        """Every stage that leads to the last and belongs to the run, first to last. `describe` reads an `init`."""
        last = self.named()
        stages = objectives.chain(self.last)
        opening = {name: last.given[name] for name in _FIRST_STAGE_SETTINGS if name in last.given}
        if opening.get("init"):
            stages = self._from_model(stages, last.config, describe(opening["init"]))
        if len(stages) > 1 and opening.get("init"):
            rest = {name: value for name, value in last.given.items() if name not in opening}
            last = self._link(self.last, rest | {"init": None})
        else:
            opening = {name: value for name, value in opening.items() if name == "fine_tune"}
        links = [last]
        for stage in reversed(stages[:-1]):
            folder = storage.join(self.run, stage)
            is_given = run_folder.has_generator(folder) and not storage.exists(
                storage.join(folder, run_folder.SETTINGS)
            )
            if links[0].config.init or is_given:
                break
            links.insert(0, self._earlier(stage, last, opening if stage == stages[0] else {}))
        return links

    def _from_model(self, stages: list[str], last: StageConfig, start: ModelInfo) -> list[str]:
        """The stages that are left when the chain starts from this model."""
        skips_ahead = self.names_all or (last.train_earlier and start.is_diffusion and last.objective.refusal(start))
        if skips_ahead and start.stage in stages[:-1]:
            return stages[stages.index(start.stage) + 1 :]
        return stages[-1:]

    def _earlier(self, stage: str, last: Link, opening: Settings) -> Link:
        section = self.config.stages.get(stage, {})
        for name in (name for name in _ONE_FOR_ALL_STAGES if name in section):
            mine = storage.absolute(section[name]) if name == "run" else anchored(section)[name]
            if mine != getattr(last.config, name):
                raise TcmError(
                    f"{stage}: {name} must be the same for stages that are trained together; run `tcm {stage}`"
                )
        finished = not self._discards(stage) and run_folder.finished_steps(storage.join(self.run, stage))
        if stage in self.records and (finished or not self.names_all):
            # What a flag has since overridden stays so. Only an edit of the section asks for something new.
            seen = values.typed(self.log.sections.get(stage, {}))
            section = {name: value for name, value in section.items() if seen.get(name, ...) != value}
        shared = {name: value for name, value in last.given.items() if name in SHARED}
        inherited = last.config.values(RESOURCES if stage in self.records else SHARED)
        if finished:
            given = section
        elif self.names_all:
            top, flags = (
                {n: v for n, v in part.items() if n not in _FIRST_STAGE_SETTINGS}
                for part in (self.config.settings, self.config.flags)
            )
            given = self._without_switches(stage, top | section | flags)
        else:
            given = shared | section
        link = self._link(stage, given | opening, inherited)
        if not (link.is_finished or self.names_all or last.config.train_earlier):
            raise TcmError(
                f"{link.config.folder}: has no finished model, and training one takes days; run `tcm {stage} --preset "
                f"{self.preset} --run {self.run}` first, or pass a model as --init "
                "(`tcm import` reads the published ones)"
            )
        return link
