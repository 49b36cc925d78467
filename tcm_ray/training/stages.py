"""Which stages a command has to train, and on what data. Everything here is checked before torch or Ray is loaded."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from tcm_ray.config import settings
from tcm_ray.config.sections import STAGES, RunSettings, StageConfig, field_names
from tcm_ray.config.settings import ConfigFile, Layers
from tcm_ray.data import manifest, named
from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.io.documents import Document
from tcm_ray.models import model_folder
from tcm_ray.runtime.parallel import Pool
from tcm_ray.training import commits
from tcm_ray.training.plan import FINISHED, SETTINGS, Plan, finished_steps, make_plan, previous_folder

_STAGE_FILES = (FINISHED, commits.FOLDER, records.GENERATOR, records.LAST, records.METRICS, "pictures", "wandb.json")


def _has_generator(stage_folder: str) -> bool:
    return storage.exists(storage.join(stage_folder, records.GENERATOR, model_folder.CONFIG))


def _was_started(stage_folder: str) -> bool:
    return storage.exists(storage.join(stage_folder, SETTINGS))


def stages_to_train(layers: Layers, config: StageConfig) -> list[StageConfig]:
    """The config, after those of any earlier stages that are missing or unfinished."""
    folder = previous_folder(config)
    if config.init or folder is None or finished_steps(folder) or (_has_generator(folder) and not _was_started(folder)):
        return [config]
    stage = STAGES[STAGES.index(config.stage) - 1]
    if not layers.preset.trains_earlier_stages:
        published = " (`tcm import` reads the published ones)"
        raise TcmError(
            f"{folder}: has no finished model, and training one takes days; run `tcm {stage} --preset "
            f"{layers.preset_name} --run {config.run}` first, or pass a model as --init{published}"
        )
    if commits.committed(folder) and _was_started(folder):  # it goes on as it began
        begun = Layers(layers.preset_name, ConfigFile.read(storage.join(folder, SETTINGS))).before_flags(stage)
        earlier = settings.changed(begun, **{name: getattr(config, name) for name in field_names(RunSettings)})
    else:
        earlier = layers.earlier(stage, config)
    return [*stages_to_train(layers, earlier), config]


class Origin(Document):
    """What the shards in a run folder were prepared from."""

    source: str
    size: int
    exact: bool
    labels: bool


def prepared_folder(config: StageConfig) -> str:
    """Where the shards are, or will be once a raw source is prepared."""
    if config.data is None:
        raise TcmError("no data; pass shards or a folder of images as --data")
    is_shards = not named.is_named(config.data) and manifest.holds_shards(config.data)
    return config.data if is_shards else storage.join(config.run, "data")


def ready_data(config: StageConfig, pool: Callable[[], AbstractContextManager[Pool]]) -> Shards:
    from tcm_ray.data import prepare
    from tcm_ray.data.pixels import Recipe

    folder = prepared_folder(config)
    if config.data and folder != config.data:
        size = config.size or prepare.usual_size([config.data])
        origin = Origin(source=config.data, size=size, exact=config.exact, labels=config.conditional)
        record = storage.join(config.run, "data.json")
        if not storage.exists(storage.join(folder, manifest.NAME)):
            with pool() as workers:
                made = prepare.for_training(
                    config.data, folder, Recipe(size, config.exact), workers, labels=origin.labels
                )
            say(f"prepared {prepare.describe(made)} in {folder}")
            origin.write(record)
        elif not storage.exists(record) or Origin.read(record) != origin:
            raise TcmError(f"{folder}: was prepared from another source or size; pass it as --data, or use a new --run")
    shards = Shards(folder)
    shards.verify_sizes()
    return shards


def plan_stages(configs: list[StageConfig], shards: Shards, restart: bool = False) -> list[Plan]:
    """Refuses whatever would fail or lose work later. `restart` is about the last stage."""
    if shards.manifest.count < 2:
        raise TcmError(f"{shards.folder}: has one image; training needs at least two")
    plans: list[Plan] = []
    for config in configs:
        plan = make_plan(
            settings.changed(config, data=shards.folder), shards.manifest, plans[-1].info if plans else None
        )
        if config.init and config.init.startswith(config.folder + "/"):
            raise TcmError(f"{config.init}: this stage would overwrite its own starting model; use a new --run")
        if not (restart and config is configs[-1]):
            _check_nothing_is_lost(plan, start_will_change=bool(plans))
        plans.append(plan)
    return plans


def _check_nothing_is_lost(plan: Plan, start_will_change: bool) -> None:
    config, way_out = plan.config, "use a new --run, or --restart to discard it"
    if commits.committed(config.folder):
        if start_will_change:
            raise TcmError(f"{config.folder}: began from an earlier stage that is now unfinished; {way_out}")
        plan.check_resumable()
    elif _has_generator(config.folder) and (finished_steps(config.folder) or 0) < config.max_steps:
        raise TcmError(f"{config.folder}: holds a generator but no checkpoint to go on from; {way_out}")


def discard(config: StageConfig) -> None:
    for name in _STAGE_FILES:
        storage.remove(storage.join(config.folder, name))


def record_settings(config: StageConfig, preset: str) -> None:
    storage.write(storage.join(config.folder, SETTINGS), settings.to_yaml(config, preset))
