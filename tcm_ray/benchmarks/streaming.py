"""Others' JPEG shards: training's loader beside stock `webdataset`, and how indexing them scales."""

import io
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np
import psutil
from PIL import Image, ImageOps

from tcm_ray.benchmarks import Inputs, Result, fixtures, in_new_process, peak_megabytes, seconds
from tcm_ray.data import prepare
from tcm_ray.data.loader import batches
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.shards import Shards
from tcm_ray.runtime.parallel import cores, local_pool

_SIDE = 256
_SHARD_SAMPLES = 512
_SHARDS = 24
_FEW_SHARDS = 8
_BATCH = 128
_ROUNDS = 3


def write(folder: str, count: int) -> str:
    """Shards as img2dataset writes them, sorted by class. Returns their brace pattern."""
    import webdataset

    random = np.random.default_rng(0)
    files = [fixtures.photograph(random, _SIDE, _SIDE) for _ in range(200)]
    os.makedirs(folder)
    with webdataset.ShardWriter(f"{folder}/%05d.tar", maxcount=_SHARD_SAMPLES, verbose=0) as shards:
        for key in range(count * _SHARD_SAMPLES):
            sample = {"jpg": files[key % len(files)], "cls": key // _SHARD_SAMPLES, "json": {"width": _SIDE}}
            shards.write({"__key__": f"{key:09d}", **sample})
    return f"{folder}/{{00000..{count - 1:05d}}}.tar"


def _index(pattern: str, folder: str, size: int) -> tuple[float, float]:
    """The seconds, and the megabytes of this process at its peak and of its helpers at the end."""
    with local_pool() as pool:
        taken = seconds(lambda: prepare.for_training(pattern, folder, Recipe(size), pool, labels=True))
        helpers = sum(child.memory_info().rss for child in psutil.Process().children()) / 2**20
    return taken, peak_megabytes() + helpers


def _stock(pattern: str, size: int) -> float:
    """With a process for each core. Their start is not timed."""
    import webdataset

    def decode(content: bytes) -> np.ndarray:
        image = Image.open(io.BytesIO(content)).convert("RGB")
        return np.asarray(image if image.size == (size, size) else ImageOps.fit(image, (size, size)))

    samples = webdataset.WebDataset(pattern, shardshuffle=100).shuffle(1000).to_tuple("jpg", "cls")
    decoded = samples.map_tuple(decode, int).batched(_BATCH)
    processes = min(cores(), _SHARDS)
    epoch = iter(webdataset.WebLoader(decoded, batch_size=None, num_workers=processes, multiprocessing_context="fork"))
    counts: list[int] = []
    taken = seconds(lambda: counts.extend(len(labels) for _, labels in epoch))
    return sum(counts) / taken


def _ours(folder: str, scratch: str) -> float:
    """With an empty cache, which the epoch fills."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache, mock.patch.dict(os.environ, TCM_CACHE=cache):
        shards = Shards(folder, cache_gb=32)
        steps = shards.manifest.count // _BATCH
        epoch = itertools.islice(batches(shards, _BATCH, 0), steps)
        return steps * _BATCH / seconds(lambda: sum(1 for _ in epoch))


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the figures for others' shards."""
    scratch = inputs.scratch
    sizes = {name: size for name, size in (("first-epoch", 64), ("first-epoch-256", 256)) if name in inputs.names}
    pattern = write(f"{scratch}/shards", _SHARDS) if sizes else ""
    for name, size in sizes.items():
        folder = f"{scratch}/{name}"
        indexing, _ = in_new_process(_index, pattern, folder, size)
        rates = [
            (in_new_process(_ours, folder, scratch), in_new_process(_stock, pattern, size)) for _ in range(_ROUNDS)
        ]
        ours, stock = map(statistics.median, zip(*rates, strict=True))
        details = {"size": size, "cores": cores(), "indexing_seconds": round(indexing, 1)}
        yield Result(name, ours, stock, "images/s", details)
    if "indexing" in inputs.names:
        speeds = []
        details = {}
        for count in (10 * _FEW_SHARDS, _FEW_SHARDS):
            taken, memory = in_new_process(_index, write(f"{scratch}/{count}", count), f"{scratch}/index-{count}", 64)
            speeds.append(count * _SHARD_SAMPLES / taken)
            details |= {f"seconds_for_{count}_shards": round(taken, 1), f"megabytes_for_{count}_shards": round(memory)}
        yield Result("indexing", speeds[0], speeds[1], "images/s", details)
