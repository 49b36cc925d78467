"""The shards that a run trains on: those given, or those made from a raw source in the run's own folder."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from tcm_ray.config.sections import StageConfig
from tcm_ray.data import manifest, named
from tcm_ray.data.manifest import Manifest
from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.io.documents import Document
from tcm_ray.runtime.parallel import Pool

_FIRST = "data"
_RECORD = "data.json"


class Origin(Document):
    """data.json: the raw source that was last prepared, as it was then, and the run's folder that has its shards."""

    CURRENT_VERSION = 2

    source: str
    size: int
    exact: bool
    labels: bool
    revision: str | None = None  # format 1 has none, and so is compared by its pixels once
    folder: str = _FIRST


def is_prepared(config: StageConfig) -> bool:
    """Whether the data is shards already."""
    if config.data is None:
        raise TcmError("no data; pass shards or a folder of images as --data")
    return not named.is_named(config.data) and manifest.holds_shards(config.data)


def _origin(config: StageConfig) -> Origin:
    from tcm_ray.data import prepare

    source = config.data or ""
    size = config.size or prepare.usual_size([source])
    revision = prepare.source_revision(source, ignore=config.run)
    return Origin(source=source, size=size, exact=config.exact, labels=config.conditional, revision=revision)


def prepared_folder(config: StageConfig) -> str | None:
    """Where the shards are, unless the source has to be prepared first."""
    if is_prepared(config):
        return config.data
    record = storage.join(config.run, _RECORD)
    if storage.exists(record):
        stored = Origin.read(record)
        folder = storage.join(config.run, storage.name(stored.folder))
        if stored == _origin(config).changed(folder=stored.folder) and _is_whole(folder):
            return folder
    return None


def expected_shape(config: StageConfig) -> tuple[int, int, int]:
    """The size, channels and classes that the data has or would have, found without writing to the run."""
    from tcm_ray.data import prepare

    source = config.data or ""
    if is_prepared(config):
        found = manifest.read(source)
        return found.size, found.channels, len(found.class_names)
    if named.is_named(source) and source != "digits":
        raise TcmError(f"{source} would have to be downloaded")
    survey = prepare.survey([source], labels=config.conditional, ignore=config.run)
    return config.size or prepare.usual_size([source]), survey.channels or 3, len(survey.class_names)


def _is_whole(folder: str) -> bool:
    return storage.exists(storage.join(folder, manifest.NAME))


@contextlib.contextmanager
def ready(config: StageConfig, pool: Callable[[], AbstractContextManager[Pool]]) -> Iterator[Shards]:
    """Shards of the data as it is now. Those of a source that has changed go beside the old ones, which earlier
    stages were trained on, and are removed again if the block refuses them."""
    if folder := prepared_folder(config):
        yield _opened(folder)
        return
    from tcm_ray.data import prepare
    from tcm_ray.data.pixels import Recipe

    origin = _origin(config)
    first = storage.join(config.run, _FIRST)
    is_first = not _is_whole(first) and (manifest.holds_shards(first) or not storage.list_files(first))
    folder = first if is_first else f"{first}-{hashlib.sha256(origin.encoded()).hexdigest()[:8]}"
    is_new = not _is_whole(folder)
    if is_new:
        with pool() as workers:
            recipe = Recipe(origin.size, origin.exact)
            made = prepare.for_training(origin.source, folder, recipe, workers, labels=origin.labels, ignore=config.run)
        if same := _same_shards(config.run, folder, made, origin):
            storage.remove(folder)
            folder = same
            is_new = False
        else:
            say(f"prepared {prepare.describe(made)} in {folder}")
    origin = origin.changed(folder=storage.name(folder))
    if is_first:  # preparing can take hours, and a refusal is seldom about the data
        origin.write(storage.join(config.run, _RECORD))
    try:
        yield _opened(folder)
    except TcmError:
        if is_new and not is_first:
            storage.remove(folder)
        raise
    origin.write(storage.join(config.run, _RECORD))


def _same_shards(run: str, new: str, made: Manifest, origin: Origin) -> str | None:
    """Shards that the run has already, of the same pixels: the source was only touched or moved."""
    record = storage.join(run, _RECORD)
    stored = Origin.read(record) if storage.exists(record) else None
    for name in (_FIRST, storage.name(stored.folder) if stored else _FIRST):
        folder = storage.join(run, name)
        if folder == new or not _is_whole(folder):
            continue
        old = manifest.read(folder)
        # Format 1 copied the shards that are now indexed, in another order, so only their number can be compared.
        was_copied = made.index and old.count == made.count and stored == origin.changed(revision=None)
        if not old.index and (old.fingerprint == made.fingerprint or was_copied):  # an old index has old locations
            return folder
    return None


def _opened(folder: str) -> Shards:
    shards = Shards(folder)
    shards.verify_sizes()
    return shards
