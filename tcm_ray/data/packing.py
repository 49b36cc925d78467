"""Decodes a source's images into a spool, and writes them as shuffled shards."""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tcm_ray.data import decoding, destination, formats, levels, spool, summary, surveying, writing
from tcm_ray.data.decoding import Item
from tcm_ray.data.layout import Layout
from tcm_ray.data.levels import Extent, Levels
from tcm_ray.data.listing import Choices, Entry, File
from tcm_ray.data.manifest import Manifest
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.spool import LocalSpool, Spool, StoredSpool
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import progress, say
from tcm_ray.runtime.parallel import Pool

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass
class _Decoded:
    rows: list[int] = field(default_factory=list)  # of the entries, in the spool's order
    faults: dict[Entry, str] = field(default_factory=dict)
    coloured: bool = False
    extents: list[Extent] = field(default_factory=list)


def pack(
    typed: list[str],
    files: list[File],
    folder: str,
    recipe: Recipe,
    pool: Pool,
    choices: Choices,
    seed: int = 0,
    channels: int | None = None,
    shard_samples: int | None = None,
) -> Manifest:
    """Says what it understood, then decodes, and touches the folder only once the source has proved sound."""
    found, classes = surveying.understand(typed, files, choices, pool)
    for line in surveying.summarise(found, classes, None).lines():
        say(line)
    with contextlib.ExitStack() as stack:
        images, decoded, chosen = _decode_in_range(found, folder, recipe, pool, stack)
        found.drop_unreadable(decoded.faults)
        _check_readable(typed[0], found, strict=not recipe.resize)
        if decoded.faults:
            classes = found.classes()
            surveying.check_labelled(found, classes)
        shuffle = np.random.Philox(key=seed).random_raw(len(found.entries)).argsort(kind="stable")
        order = np.argsort(decoded.rows)[shuffle]
        depth = channels or (3 if decoded.coloured else 1)

        def read_images(step: int) -> Iterator[np.ndarray]:
            for part in images.shuffled(order, step, pool):
                if depth == 1 and decoded.coloured:
                    yield (part @ _LUMA).round().astype(np.uint8)[..., None]
                else:
                    yield np.ascontiguousarray(part[..., :depth])

        shape = (recipe.size, recipe.size, depth)
        names = [found.entries[row].name for row in shuffle.tolist()]
        with destination.replacing(folder) as prefix:
            labels = classes.labels[shuffle]
            made = writing.write_shards(prefix, read_images, shape, labels, names, classes.names, pool, shard_samples)
            stack.close()
            if chosen:
                made = made.changed(format_version=Manifest.CURRENT_VERSION, levels=chosen)
            survey = surveying.summarise(found, classes, depth)
            destination.finish(folder, made, summary.report(survey, found.listing, found.held_out, chosen))
    skipped = found.listing.unreadable
    for line in summary.outcome(skipped, len(skipped), "skipped", chosen):
        say(line)
    return made


def _decode_in_range(
    found: Layout, folder: str, recipe: Recipe, pool: Pool, stack: contextlib.ExitStack
) -> tuple[Spool, _Decoded, Levels | None]:
    """Decodes twice if the images turn out to need another range than their type suggests."""
    images = stack.enter_context(contextlib.closing(_spool(folder, recipe.size, pool)))
    decoded = _decode_all(found, recipe, images, pool)
    if recipe.levels and not decoded.extents:
        raise TcmError("--levels is for images of more than 8 bits, and there are none")
    chosen, again = (recipe.levels, False) if recipe.levels else levels.choose(decoded.extents)
    if not again:
        return images, decoded, chosen
    stack.close()
    say("reading again, now that the range of the values is known")
    return _decode_in_range(found, folder, dataclasses.replace(recipe, levels=chosen), pool, stack)


def _spool(folder: str, size: int, pool: Pool) -> Spool:
    """On a cluster, the decoded images go where the shards will: that storage has room for the data set."""
    if pool.shares_disk:
        return LocalSpool(size)
    if storage.is_remote(folder):
        return StoredSpool(size, storage.join(folder, destination.SCRATCH))
    os.makedirs(folder, exist_ok=True)
    return LocalSpool(size, folder)


def _decode_all(found: Layout, recipe: Recipe, images: Spool, pool: Pool) -> _Decoded:
    waiting: deque[list[int]] = deque()
    decoded = _Decoded()

    def tasks() -> Iterator[tuple[str | None, list[Item], Recipe]]:
        items = decoding.items(found.entries, found.choices, recipe.size)
        for number, (rows, group) in enumerate(decoding.tasks(items, recipe.size, pool.shares_disk)):
            waiting.append(rows)
            yield images.place(number), group, recipe

    with progress("reading", len(found.entries)) as bar:
        for number, pictures in enumerate(pool.map(spool.decode_into, tasks())):
            images.add(number, pictures)
            decoded.coloured |= pictures.coloured
            decoded.extents = levels.merged(decoded.extents + pictures.extents)
            for row, fault in zip(waiting.popleft(), pictures.faults, strict=True):
                if fault == formats.LFS_POINTER:  # skipping these would train on whatever part was fetched
                    raise TcmError(f"{found.entries[row].name}: is {fault}")
                if fault:
                    decoded.faults[found.entries[row]] = fault
                else:
                    decoded.rows.append(row)
            bar.advance(len(pictures.faults))
    return decoded


def _check_readable(source: str, found: Layout, strict: bool) -> None:
    faults = found.listing.unreadable
    count = len(found.entries)
    if len(faults) > (0 if strict else count) or not count:
        raise decoding.unusable(source, faults, len(faults), len(faults) + count)
