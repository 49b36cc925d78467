"""The folder that `prepare` writes. A data set in it stays whole until the manifest of the next takes its place."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from tcm_ray.data import manifest
from tcm_ray.data.manifest import Manifest
from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.io import lease, pictures, storage
from tcm_ray.io.documents import write_json

PREVIEW = "preview.png"
REPORT = "report.json"
SCRATCH = ".scratch"
_PREVIEW_IMAGES = 64
_SHARD = re.compile(r"shard-(?:(\d+)-)?\d+\.tar")  # the first number counts the overwrites


def check(folder: str, overwrite: bool) -> None:
    """Refuses a folder in which something would be lost."""
    if storage.exists(folder):
        raise TcmError(f"{folder}: is a file; the last argument is the folder to write")
    names = storage.list_files(folder).keys() - {lease.NAME}
    present = [name for name in names if not (storage.name(name).startswith(".") or name.startswith(SCRATCH))]
    if present and not manifest.holds_shards(folder):
        raise TcmError(f"{folder}: holds other files; the last argument is a new or empty folder to write")
    if manifest.NAME in present and not overwrite:
        raise TcmError(f"{folder}: holds a data set already; pass --overwrite to replace it")


@contextlib.contextmanager
def held(folder: str, overwrite: bool) -> Iterator[None]:
    """Keeps other writers out."""
    check(folder, overwrite)
    with lease.hold(folder):
        check(folder, overwrite)  # another writer may have finished meanwhile
        yield


def mark_unfinished(folder: str) -> None:
    """Says whose the files are until there is a manifest."""
    storage.write(storage.join(folder, manifest.UNFINISHED), b"`tcm prepare` has not finished here.\n")


@contextlib.contextmanager
def replacing(folder: str) -> Iterator[str]:
    """Yields the start of the new shards' locations. What a failure leaves of them is removed."""
    is_new = not storage.exists(storage.join(folder, manifest.NAME))
    if is_new:
        mark_unfinished(folder)
    _remove_unlisted(folder)
    overwrites = [int(found[1] or 0) for name in storage.list_files(folder) if (found := _SHARD.fullmatch(name))]
    try:
        yield storage.join(folder, "shard-" if is_new else f"shard-{max(overwrites, default=0) + 1}-")
    except BaseException:
        with contextlib.suppress(TcmError, OSError):
            _remove_unlisted(folder)
        raise


def _remove_unlisted(folder: str) -> None:
    """Removes the shards that the manifest does not list."""
    listed = set()
    if storage.exists(storage.join(folder, manifest.NAME)):
        try:
            listed = {shard.name for shard in manifest.read(folder).shards}
        except TcmError:  # damaged, or from a later release: its shards go once it has been replaced
            return
    for name in storage.list_files(folder).keys() - listed:
        if _SHARD.fullmatch(name):
            storage.remove(storage.join(folder, name))


def finish(folder: str, made: Manifest, report: dict[str, Any]) -> None:
    """Writes the manifest, which makes the data set, and removes the one before."""
    images = Shards(folder, described=made).rows(0, min(made.count, _PREVIEW_IMAGES)).images

    def write_extras() -> None:
        storage.write(storage.join(folder, PREVIEW), pictures.png(pictures.grid(images)))
        write_json(storage.join(folder, REPORT), report)

    location = storage.join(folder, manifest.NAME)
    if storage.exists(location):  # the earlier data set keeps its own until it is replaced
        made.write(location)
        storage.remove(storage.join(folder, "statistics"))
        _remove_unlisted(folder)
        write_extras()
    else:
        write_extras()
        made.write(location)
    storage.remove(storage.join(folder, manifest.UNFINISHED))
