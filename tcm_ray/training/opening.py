"""The changes with which a call opens: settings recorded, a starting model copied, a stage discarded.

They are made by the leading worker, once the first stage is set up, so that a call that cannot train changes nothing.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from tcm_ray.config.sections import RESOURCES, SETTING_NAMES, Settings, StageConfig
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.training import commits, run_folder
from tcm_ray.training.chain import Chain, Link
from tcm_ray.training.plan import Plan
from tcm_ray.training.run_folder import RunLog

INCOMING = ".incoming"  # a starting model on its way into the run


@dataclass(frozen=True)
class Opening:
    """`configs` are the stages to train, and `model` is the first one's start."""

    run: str
    preset: str
    configs: list[StageConfig]
    model: str | None
    discarded: list[str]  # stages
    new_mid_times: dict[str, float]  # by stage folder
    log: RunLog
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, chain: Chain, links: Sequence[Link], plans: Sequence[Plan]) -> "Opening":
        by_stage = {link.config.stage: link for link in links}
        discarded = [link.config.stage for link in links if link.discarded and link.config.stage in _stages(plans)]
        changes = [change for change in chain.log.changes if change["stage"] not in discarded]
        configs = {plan.config.stage: plan.config for plan in plans}
        mid_times = {}
        for stage, link in by_stage.items():
            if not link.recorded or link.discarded or (stage == chain.last and not chain.has_own_folder):
                continue
            config = configs.get(stage, link.config)
            if commit := commits.newest(config.folder):
                changes += _changes(link.before, config, commit.step)
            if config.second_time != link.before.second_time:
                mid_times[config.folder] = config.second_time
                configs[stage] = config
        sections = chain.log.sections | {
            stage: chain.config.stages[stage] for stage in by_stage.keys() & chain.config.stages
        }
        log = chain.log.changed(sections=sections, changes=tuple(changes))
        ordered = [configs[stage] for stage in by_stage if stage in configs]
        return cls(chain.run, chain.preset, ordered, plans[0].model if plans else None, discarded, mid_times, log)

    def is_pending(self) -> bool:
        """Workers that are restarted must not discard what they have trained since."""
        return run_folder.read_log(self.run).opening != self.token

    def apply(self, first: StageConfig | None = None) -> None:
        """`first` is the stage that `model` belongs to. What can fail for lack of room comes before what discards."""
        self.log.write(storage.join(self.run, run_folder.LOG))
        copy = first and storage.join(first.folder, run_folder.START)
        incoming = None
        if first and copy and first.init and self.model and not storage.is_inside(self.model, copy):
            incoming = storage.join(self.run, INCOMING)
            if self.model != incoming:
                model_folder.copy(self.model, incoming)
        for stage in reversed(self.discarded):
            run_folder.discard(storage.join(self.run, stage))
        if incoming and copy:
            model_folder.move(incoming, copy)
        for config in self.configs:
            if not config.init:
                storage.remove(storage.join(config.folder, run_folder.START))
            if config.folder in self.new_mid_times:
                _set_mid_time(config.folder, self.new_mid_times[config.folder])
            run_folder.write_record(config, self.preset)
        self.log.changed(opening=self.token).write(storage.join(self.run, run_folder.LOG))


def _stages(plans: Sequence[Plan]) -> set[str]:
    return {plan.config.stage for plan in plans}


def _changes(before: StageConfig, now: StageConfig, step: int) -> list[Settings]:
    old, new = (config.values(SETTING_NAMES - RESOURCES - {"earlier_rates"}) for config in (before, now))
    return [
        {"stage": now.stage, "step": step, "setting": name, "was": old[name], "now": value}
        for name, value in new.items()
        if value != old[name]
    ]


def _set_mid_time(stage_folder: str, mid_time: float) -> None:
    for name in (records.GENERATOR, records.LAST):
        folder = storage.join(stage_folder, name)
        if model_folder.holds_model(folder):
            model_folder.read_info(folder).changed(mid_time=mid_time).write(storage.join(folder, model_folder.CONFIG))
