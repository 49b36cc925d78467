"""Refuses a call that would ignore a setting, give a wrong result or lose work. Nothing is written here."""

import dataclasses
from collections.abc import Sequence

from tcm_ray.config import values
from tcm_ray.config.config import preset_settings
from tcm_ray.config.sections import MID_TIME_SETTINGS, RESOURCES, ModelSection, field_names
from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.method import objectives
from tcm_ray.models import model_folder
from tcm_ray.training import commits, run_folder
from tcm_ray.training.chain import Chain, Link
from tcm_ray.training.plan import Plan, make_plan, model_settings

# On a finished stage, these are checked against its checkpoint or its model, or concern only the call.
_CHECKED_ELSEWHERE = field_names(ModelSection) | RESOURCES | MID_TIME_SETTINGS
_CHECKED_ELSEWHERE |= {"data", "size", "init", "fine_tune", "train_earlier", "max_steps"}


def plan_chain(chain: Chain, links: Sequence[Link], data: str, manifest: Manifest, model: str | None) -> list[Plan]:
    """A plan for the last stage, and for each before it that has steps to take. `model` is the first link's `init`."""
    if manifest.count < 2:
        raise TcmError(f"{data}: has one image; training needs at least two")
    plans: list[Plan] = []
    for link in links:
        own_model = model if link is links[0] else None
        if link.is_finished and link is not links[-1] and not plans:
            _check_earlier(chain, link, own_model, data, manifest)
            continue
        config = values.changed(link.config, data=data)
        start = plans[-1].info if plans else None
        plan = make_plan(
            config, manifest, start, own_model, afresh=link.discarded or not _has_folder(chain, link, links)
        )
        _check_model_settings(chain, link, plan, is_imported=bool(links[0].config.init))
        if _has_folder(chain, link, links):
            _check_nothing_is_lost(chain, link, plan, start_will_change=bool(plans))
        plans.append(plan)
    _check_flags(chain, links, plans)
    return plans


def _has_folder(chain: Chain, link: Link, links: Sequence[Link]) -> bool:
    return chain.has_own_folder or link is not links[-1]


def _check_earlier(chain: Chain, link: Link, model: str | None, data: str, manifest: Manifest) -> None:
    """A finished stage may have been trained on other data, so only what the call asks of it is looked at."""
    _check_finished(link, also=field_names(ModelSection) | {"max_steps"})
    if model:
        make_plan(values.changed(link.config, data=data), manifest, model=model).check_resumable()


def _check_finished(link: Link, also: set[str] | None = None) -> None:
    ignored = (_CHECKED_ELSEWHERE - (also or set())) | link.config.unused()
    for name, value in link.changes.items():
        if name not in ignored:
            raise TcmError(
                f"{link.config.folder}: has finished with {name} {getattr(link.before, name)}, so {value} would have "
                f"no effect. Use a new --run, or `tcm {link.config.stage}` with --restart or a larger --max-steps"
            )


def check_resumable(plan: Plan, start_will_change: bool = False) -> None:
    """Refuses a stage whose checkpoints or generator would be of no use."""
    config = plan.config
    way_out = "use a new --run, or --restart to discard it"
    if commits.committed(config.folder):
        if start_will_change:
            raise TcmError(f"{config.folder}: began from an earlier stage that is now unfinished; {way_out}")
        plan.check_resumable()
    elif run_folder.has_generator(config.folder) and (run_folder.finished_steps(config.folder) or 0) < config.max_steps:
        raise TcmError(f"{config.folder}: holds a generator but no checkpoint to go on from; {way_out}")


def _check_nothing_is_lost(chain: Chain, link: Link, plan: Plan, start_will_change: bool) -> None:
    config = plan.config
    init = config.init if "init" in link.given else None
    if init and storage.is_inside(init, config.folder) and init != storage.join(config.folder, run_folder.START):
        raise TcmError(f"{init}: this stage would overwrite its own starting model; use a new --run")
    if not link.discarded:
        check_resumable(plan, start_will_change)
        _check_past(link, plan)
    if link.is_finished:
        if link.recorded:
            _check_finished(link)
        return
    for later in objectives.stages():
        is_discarded = chain.restart and (chain.names_all or later == chain.last) and chain.has_own_folder
        if (
            objectives.of_stage(later).follows == config.stage
            and not is_discarded
            and _depends(chain.run, later, config.folder)
        ):
            raise TcmError(
                f"{config.folder}: cannot change, since {later} has begun from it. Go on in a new --run with --init "
                f"{run_folder.generator_of(config.folder)}, or remove {chain.run}/{later} first"
            )


def _depends(run: str, stage: str, earlier_folder: str) -> bool:
    """Whether a stage has work that began from the earlier one's model, and has no copy of that."""
    folder = storage.join(run, stage)
    if not run_folder.has_work(folder) or model_folder.holds_model(storage.join(folder, run_folder.START)):
        return False
    record = run_folder.read_record(run, stage)
    if record is None:
        return False
    return not record.settings.get("init") or storage.is_inside(record.settings["init"], earlier_folder)


def _check_past(link: Link, plan: Plan) -> None:
    """Steps that have been taken cannot be asked for in another way."""
    config = plan.config
    taken = plan.resumes.step if plan.resumes else 0
    way_out = f"use a new --run, or `tcm {config.stage} --restart`"
    if config.max_steps < taken and "max_steps" in link.given:
        raise TcmError(
            f"{config.folder}: has taken {taken:,} steps, more than max_steps {config.max_steps:,}; {way_out}"
        )
    asked = link.changes.get("earlier_rates")
    if asked is not None and plan.resumes:
        wanted = dataclasses.replace(config, earlier_rates=asked)
        if any(wanted.rate_at(until - 1) != config.rate_at(until - 1) for until, _ in (*asked, *config.earlier_rates)):
            raise TcmError(f"{config.folder}: earlier_rates differs from the rates that were used; {way_out}")


def _check_model_settings(chain: Chain, link: Link, plan: Plan, is_imported: bool) -> None:
    """What a file shares with its preset is not held against a model from elsewhere, since it may be a copy of it."""
    spec = plan.info.backbone
    manifest = plan.manifest
    actual = model_settings(spec, plan.info.preconditioner) | {"size": manifest.size}
    if manifest.class_names:
        actual["conditional"] = bool(spec.classes)
    usual = preset_settings(chain.preset, plan.config.stage)
    is_imported = is_imported or any("imported" in entry for entry in plan.info.lineage)
    for name in (field_names(ModelSection) | {"size", "conditional"}) & link.given.keys():
        value = link.given[name]
        is_inherited = value == usual[name] and name not in chain.config.flags
        does_not_apply = name not in actual
        if value is None or value == actual.get(name) or (name == "conditional" and does_not_apply):
            continue
        if is_inherited and (is_imported or does_not_apply or name == "size"):
            continue
        if name == "size":
            raise TcmError(f"{plan.config.data}: has images of size {manifest.size}, not {value}; prepare them again")
        found = (
            f"is a {spec.kind}, which has no {name}" if does_not_apply else f"has {name} {actual[name]}, not {value}"
        )
        if not plan.start:
            raise TcmError(
                f"the network {found}; a registered backbone takes --backbone-arguments, a built-in one does not"
            )
        raise TcmError(
            f"{plan.config.init or plan.model}: {found}, and {plan.config.stage} starts from it. Leave {name} out, or "
            "train a new network in a new --run"
        )


def _check_flags(chain: Chain, links: Sequence[Link], plans: Sequence[Plan]) -> None:
    """A file may serve several commands, but a flag is meant for this one."""
    concerned = [plan.config for plan in (plans if chain.names_all else plans[-1:])]
    for name, value in chain.config.flags.items():
        if all(name in config.unused() for config in concerned) and value != getattr(links[-1].before, name):
            raise TcmError(f"{name} has no effect on {concerned[-1].stage}; leave it out, or give it to its own stage")
    last = links[-1]
    if "exact" in last.changes and last.config.data == plans[-1].config.data:
        raise TcmError(f"{last.config.data}: is prepared already, so exact has no effect; pass the images as --data")
    if "init_step" in last.changes and not any(
        plan.start and plan.start.sampler == plan.info.sampler for plan in plans
    ):
        raise TcmError("init_step has no effect, since the schedules begin anew here; leave it out")
