"""From any collection of images to shards."""

import hashlib
import re
import tempfile
from typing import Literal

import numpy as np

from tcm_ray.data import labels as labelling
from tcm_ray.data import manifest, named, pixels, scan, writing
from tcm_ray.data.decoding import Spool, decode_all
from tcm_ray.data.manifest import Manifest
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.scan_report import ScanReport
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.io.documents import write_json
from tcm_ray.runtime.parallel import Pool

REPORT = "report.json"
MAX_SIZE = 1024
_OUR_FILE = re.compile(rf"shard-\d+\.tar|statistics/.*|{writing.PREVIEW}|{REPORT}")


def usual_size(sources: list[str]) -> int:
    return named.DIGITS_SIZE if sources == ["digits"] and named.is_named("digits") else 32


def first_image_size(source: str) -> int:
    for entry, content in scan.scan([source], ScanReport(), 0):
        try:
            return pixels.width(storage.read(content) if isinstance(content, str) else content)
        except TcmError as error:
            raise TcmError(f"{entry.name}: {error}") from error
    raise TcmError(f"{source}: no images found")


def prepare(
    sources: list[str],
    destination: str,
    recipe: Recipe,
    pool: Pool,
    *,
    seed: int = 0,
    labels: bool = True,
    channels: Literal[1, 3] | None = None,
    shard_samples: int | None = None,
    overwrite: bool = False,
) -> Manifest:
    if not 1 <= recipe.size <= MAX_SIZE:
        raise TcmError(f"size {recipe.size} is outside 1..{MAX_SIZE}")
    _check_destination(destination, overwrite)
    locations = sorted({location for source in sources for location in named.locations(source)})
    if destination in locations:
        raise TcmError(f"{destination}: is both a source and the destination")
    report = ScanReport(class_names=named.class_names(sources))
    with tempfile.TemporaryFile(dir=storage.cache_folder("scratch")) as file:
        spool = Spool(file, recipe.size)
        decode_all(scan.scan(locations, report, recipe.size, destination), recipe, report, spool, pool)
        _check_readable(sources, len(spool.entries), report, strict=not recipe.resize)
        entries = labelling.training_entries(spool.entries)
        report.held_out = len(spool.entries) - len(entries)
        # By name first, so that the order in which a folder or archive lists its files does not matter.
        entries = dict(sorted(entries.items(), key=lambda item: (item[1].source, item[1].name)))
        numbers, class_names = labelling.classes(entries, report) if labels else (np.full(len(entries), -1), ())
        shuffle = np.random.Philox(key=seed).random_raw(len(entries)).argsort(kind="stable")
        rows = np.array(list(entries))[shuffle].tolist()
        depth = channels or (3 if spool.coloured else 1)
        _clear(destination)
        result = writing.write_shards(
            destination,
            lambda part: spool.read(rows[part], depth),
            numbers[shuffle],
            [entries[row].name for row in rows],
            class_names,
            pool,
            shard_samples,
        )
    _report(destination, result, report)
    result.write(storage.join(destination, manifest.NAME))
    storage.remove(storage.join(destination, manifest.UNFINISHED))
    return result


def _check_destination(destination: str, overwrite: bool) -> None:
    if storage.exists(destination):
        raise TcmError(f"{destination}: is a file; the last argument is the folder to write")
    present = [name for name in storage.list_files(destination) if not storage.name(name).startswith(".")]
    if present and not manifest.holds_shards(destination):
        raise TcmError(f"{destination}: holds other files; the last argument is a new or empty folder to write")
    if manifest.NAME in present and not overwrite:
        raise TcmError(f"{destination}: holds a data set already; pass --overwrite to replace it")


def _check_readable(sources: list[str], count: int, report: ScanReport, strict: bool) -> None:
    skipped = len(report.unreadable)
    if skipped > (0 if strict else count):
        name, reason = next(iter(report.unreadable.items()))
        raise TcmError(f"{sources[0]}: {skipped:,} of {skipped + count:,} images cannot be used ({name}: {reason})")
    if not count:
        raise TcmError(f"{', '.join(sources[:3])}: no images found")


def _clear(destination: str) -> None:
    storage.write(storage.join(destination, manifest.UNFINISHED), b"`tcm prepare` has not finished here.\n")
    storage.remove(storage.join(destination, manifest.NAME))
    for name in filter(_OUR_FILE.fullmatch, storage.list_files(destination)):
        storage.remove(storage.join(destination, name))


def _report(destination: str, result: Manifest, report: ScanReport) -> None:
    content = {
        "images": result.count,
        "classes": dict(zip(result.class_names, result.class_counts, strict=True)),
        "held_out": report.held_out,
        "skipped": [{"name": name, "reason": reason} for name, reason in report.unreadable.items()],
        "not_images": report.ignored,
    }
    write_json(storage.join(destination, REPORT), content)
    for name, reason in list(report.unreadable.items())[:5]:
        say(f"skipped {name!r}: {reason}")
    if report.unreadable:
        say(f"{len(report.unreadable):,} unreadable files were skipped; {REPORT} names them")
    if report.held_out:
        say(f"{report.held_out:,} test and validation images were left out")


def describe(result: Manifest) -> str:
    colour = "grey" if result.channels == 1 else "RGB"
    classes = f"{len(result.class_names):,} classes" if result.class_names else "no classes"
    return (
        f"{result.count:,} {colour} images of {result.size}×{result.size}, {classes}, deviation {result.deviation:.3f}"
    )


def for_training(source: str, folder: str, recipe: Recipe, pool: Pool, *, labels: bool, ignore: str) -> Manifest:
    """Makes a run's shards from a raw source."""
    return prepare([source], folder, recipe, pool, labels=labels)


def source_revision(source: str, ignore: str) -> str:
    """A digest of a raw source's listing, without the folder `ignore`."""
    places = [] if named.is_named(source) else named.locations(source)
    files = [storage.join(place, name) for place in places for name in storage.list_files(place)]
    files = [file for file in files + places if not file.startswith(f"{ignore}/") and storage.exists(file)]
    return hashlib.sha256(repr([(file, storage.revision(file)) for file in files]).encode()).hexdigest()[:16]
