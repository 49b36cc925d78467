"""From any collection of images to a data set: shards of our own, or an index of others'."""

import contextlib
import dataclasses
from typing import Literal

import numpy as np

from tcm_ray.data import destination, indexing, named, packing, pixels, sources, surveying, webdataset_shards
from tcm_ray.data.listing import Choices, File, Listing
from tcm_ray.data.manifest import Manifest
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.scan import Scanner
from tcm_ray.data.summary import Survey
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.runtime.parallel import Pool, local_pool

MAX_SIZE = 1024


def usual_size(typed: list[str]) -> int:
    """The size that is used if none is given."""
    return named.DIGITS_SIZE if typed == ["digits"] and named.is_named("digits") else 32


def first_image_size(source: str) -> int:
    """The width of the first image that a raw source holds."""
    for file in sources.files(sources.locations([source])):
        for entry, content in Scanner(Listing(), Choices(labels=False), read=True).scan(file):
            try:
                return pixels.width(b"" if content is None else content)
            except TcmError as error:
                raise TcmError(f"{entry.name}: {error}") from error
    raise TcmError(f"{source}: no images found")


def source_revision(source: str, ignore: str | None = None) -> str:
    """A digest of a raw source's listing, but for the folder `ignore`. It changes when images are added or removed."""
    return sources.revision(source, ignore)


def survey(
    typed: list[str],
    pool: Pool | None = None,
    *,
    labels: bool = True,
    choices: Choices | None = None,
    ignore: str | None = None,
) -> Survey:
    """What `prepare` would make of the sources, but for the folder `ignore`. It decodes only a few images."""
    files = sources.files(sources.locations(typed), ignore)
    with contextlib.nullcontext(pool) if pool else local_pool() as workers:
        found, classes = surveying.understand(typed, files, _with_labels(choices, labels), workers)
    return surveying.summarise(found, classes, surveying.likely_channels(typed[0], found))


def prepare(
    typed: list[str],
    folder: str,
    recipe: Recipe,
    pool: Pool,
    *,
    seed: int = 0,
    labels: bool = True,
    choices: Choices | None = None,
    channels: Literal[1, 3] | None = None,
    shard_samples: int | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Packs the sources into shuffled, lossless shards in the folder."""
    _check_recipe(recipe)
    with destination.held(folder, overwrite):
        files = _files(typed, folder, folder)
        choices = _with_labels(choices, labels)
        return packing.pack(typed, files, folder, recipe, pool, choices, seed, channels, shard_samples)


def for_training(
    source: str, folder: str, recipe: Recipe, pool: Pool, *, labels: bool, ignore: str | None = None
) -> Manifest:
    """Makes a folder of a run, whose lease the caller holds, into a data set. `ignore` is the run, if need be.

    Others' WebDataset shards are only indexed, unless they are local and the run is not: its workers may then be
    on machines that cannot see them.
    """
    _check_recipe(recipe)
    destination.check(folder, overwrite=False)
    choices = Choices(labels=labels)
    files = _files([source], folder, ignore or folder)
    can_stream = recipe.resize and (storage.is_remote(source) or not storage.is_remote(folder))
    if can_stream and (shards := webdataset_shards.recognise(files, choices, pool)):
        return indexing.index(shards, folder, recipe, pool, choices)
    return packing.pack([source], files, folder, recipe, pool, choices)


def describe(result: Manifest) -> str:
    """A data set in one line."""
    colour = "grey" if result.channels == 1 else "RGB"
    classes = f"{len(result.class_names):,} classes" if result.class_names else "no classes"
    return (
        f"{result.count:,} {colour} images of {result.size}×{result.size}, {classes}, deviation {result.deviation:.3f}"
    )


def _with_labels(choices: Choices | None, labels: bool) -> Choices:
    return dataclasses.replace(choices or Choices(), labels=labels)


def _check_recipe(recipe: Recipe) -> None:
    if not 1 <= recipe.size <= MAX_SIZE:
        raise TcmError(f"size {recipe.size} is outside 1..{MAX_SIZE}")
    if recipe.levels and not -np.inf < recipe.levels[0] < recipe.levels[1] < np.inf:
        raise TcmError("--levels takes the value of black, and then a greater one for white")


def _files(typed: list[str], folder: str, ignore: str) -> list[File]:
    roots = sources.locations(typed)
    if folder in roots:
        raise TcmError(f"{folder}: is both a source and the destination")
    return sources.files(roots, ignore)
