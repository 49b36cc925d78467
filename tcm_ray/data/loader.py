"""One worker's batches, fetched ahead of the step."""

import itertools
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tcm_ray.data.blocks import Samples
from tcm_ray.data.order import SampleOrder
from tcm_ray.data.shards import Shards


class Batch(NamedTuple):
    """One worker's share of a step's images."""

    rows: np.ndarray  # places in the global batch
    images: np.ndarray
    labels: np.ndarray


def batches(
    shards: Shards, batch: int, seed: int, first_step: int = 0, rank: int = 0, workers: int = 1
) -> Generator[Batch, None, None]:
    """Yields a worker's share of each step from `first_step` on, for ever."""
    per_block = shards.manifest.block_samples
    order = SampleOrder(shards.manifest.count, per_block, seed)
    # A block is asked for about half its lifetime ahead, and is dropped when no planned step holds it any more.
    steps_ahead = int(np.clip(per_block * order.lanes // (2 * batch), 4, 256))
    held: WeakValueDictionary[int, Future[Samples]] = WeakValueDictionary()
    planned: deque[tuple[np.ndarray, np.ndarray, dict[int, Future[Samples]]]] = deque()
    readers = ThreadPoolExecutor(shards.readers, "tcm-loader")

    def fetch(number: int) -> Future[Samples]:
        future = held.get(number)
        if future is None:
            future = held[number] = readers.submit(shards.block, number)
        return future

    try:
        for step in itertools.count(first_step):
            rows, samples = order.share(step, batch, rank, workers)
            planned.append((rows, samples, {n: fetch(n) for n in np.unique(samples // per_block).tolist()}))
            if len(planned) > steps_ahead:
                yield _assemble(shards, *planned.popleft())
    finally:
        readers.shutdown(wait=False, cancel_futures=True)


def _assemble(shards: Shards, rows: np.ndarray, samples: np.ndarray, futures: dict[int, Future[Samples]]) -> Batch:
    images = np.empty((len(rows), *shards.manifest.image_shape), np.uint8)
    labels = np.empty(len(rows), np.int64)
    by_block = samples.argsort()
    numbers, offsets = np.divmod(samples[by_block], shards.manifest.block_samples)
    bounds = [*np.searchsorted(numbers, list(futures)).tolist(), len(rows)]
    for future, (start, stop) in zip(futures.values(), itertools.pairwise(bounds), strict=True):
        block = future.result()
        places = by_block[start:stop]
        wanted = offsets[start:stop]
        images[places] = block.images[wanted]
        labels[places] = block.labels[wanted]
    return Batch(rows, images, labels)
