"""Holds decoded images between decoding them in the source's order and writing them shuffled."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tcm_ray.data import decoding, sources
from tcm_ray.data.decoding import Item, Pictures
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.scratch import Scratch
from tcm_ray.io import storage
from tcm_ray.io.console import progress
from tcm_ray.runtime.parallel import Pool

SORT_BYTES = 256 << 20  # the most that a task of `StoredSpool` sorts, or that its reader holds


class LocalSpool:
    """One scratch file, from which the images are read in any order."""

    def __init__(self, size: int, folder: str | None = None) -> None:
        self._scratch = Scratch(folder)
        self._shape = (size, size, 3)

    def place(self, task: int) -> str | None:
        """Where a task is to store its pixels. Here it sends them back."""
        return None

    def add(self, task: int, pictures: Pictures) -> None:
        self._scratch.append(pictures.pixels.tobytes())

    def shuffled(self, order: np.ndarray, step: int, pool: Pool) -> Iterator[np.ndarray]:
        """The images whose numbers are in `order`, `step` at a time."""
        length = int(np.prod(self._shape))
        for start in range(0, len(order), step):
            content = b"".join(self._scratch.read(row * length, length) for row in order[start : start + step].tolist())
            yield np.frombuffer(content, np.uint8).reshape(-1, *self._shape)

    def close(self) -> None:
        self._scratch.close()


class _Run(NamedTuple):
    """A stored file of images that are sorted by their final places."""

    location: str
    places: np.ndarray


class StoredSpool:
    """An external sort through object storage, so that no node's disk holds the images.

    Each decoding task stores a piece. Further tasks join pieces into sorted runs, and any stretch of the final order
    is then one range of each run.
    """

    def __init__(self, size: int, folder: str) -> None:
        self._folder = folder
        self._shape = (size, size, 3)
        self._length = 3 * size**2
        self._pieces: list[str] = []
        self._ends = [0]
        self.close()  # what a killed job left

    def place(self, task: int) -> str:
        """Where a task is to store its pixels."""
        return storage.join(self._folder, f"piece-{task}")

    def add(self, task: int, pictures: Pictures) -> None:
        self._pieces.append(self.place(task))
        self._ends.append(self._ends[-1] + pictures.faults.count(None))

    def shuffled(self, order: np.ndarray, step: int, pool: Pool) -> Iterator[np.ndarray]:
        """The images whose numbers are in `order`, `step` at a time."""
        runs = self._sort(order.argsort(), pool)
        window = max(SORT_BYTES // (step * self._length), 1) * step
        for start in range(0, len(order), window):
            images = self._read(runs, start, min(start + window, len(order)))
            yield from (images[first : first + step] for first in range(0, len(images), step))

    def _sort(self, places: np.ndarray, pool: Pool) -> list[_Run]:
        runs = []
        tasks = []
        first = 0
        while first < len(self._pieces):
            last = max(bisect.bisect(self._ends, self._ends[first] + SORT_BYTES // self._length) - 1, first + 1)
            own = places[self._ends[first] : self._ends[last]]
            runs.append(_Run(storage.join(self._folder, f"run-{first}"), np.sort(own)))
            tasks.append((self._pieces[first:last], own.argsort(), self._length, runs[-1].location))
            first = last
        with progress("shuffling", len(places)) as bar:
            for count in pool.map(_join, tasks):
                bar.advance(count)
        return runs

    def _read(self, runs: list[_Run], start: int, stop: int) -> np.ndarray:
        images = np.empty((stop - start, *self._shape), np.uint8)

        def read(run: _Run) -> None:
            first, last = np.searchsorted(run.places, (start, stop)).tolist()
            if last > first:
                content = storage.read(run.location, first * self._length, (last - first) * self._length)
                images[run.places[first:last] - start] = np.frombuffer(content, np.uint8).reshape(-1, *self._shape)

        sources.concurrently(read, runs, remote=True)
        return images

    def close(self) -> None:
        storage.remove(self._folder)


Spool = LocalSpool | StoredSpool


def _join(pieces: list[str], order: np.ndarray, length: int, location: str) -> int:
    """The pieces stay until the end, since Ray runs a task again if its node is lost."""
    images = np.frombuffer(b"".join(map(storage.read, pieces)), np.uint8).reshape(-1, length)
    storage.write(location, images[order].tobytes())
    return len(order)


def decode_into(location: str | None, group: list[Item], recipe: Recipe) -> Pictures:
    """A decoding task. Given a location, it stores the pixels there rather than sending them back."""
    pictures = decoding.decode(group, recipe)
    if location is None:
        return pictures
    storage.write(location, pictures.pixels.tobytes())
    return pictures._replace(pixels=pictures.pixels[:0])
