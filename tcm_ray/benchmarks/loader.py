"""Our loader beside a stock `webdataset` pipeline with Pillow decoding, over the same shards."""

import itertools
import os
from collections.abc import Iterator
from unittest import mock

import webdataset

from tcm_ray.benchmarks import Inputs, Result, fixtures, seconds
from tcm_ray.data.loader import batches
from tcm_ray.data.shards import Shards

_BATCH = 512


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the loader's rates."""
    folder = fixtures.shards(inputs.scratch, inputs.data, 50_000)
    manifest = Shards(folder).manifest
    steps = max(manifest.count // _BATCH, 1)

    def stock() -> None:
        samples = webdataset.WebDataset([f"{folder}/{shard.name}" for shard in manifest.shards], shardshuffle=100)
        wanted = ("png", "cls") if manifest.class_names else ("png",)
        for _ in samples.shuffle(1000).decode("rgb8").to_tuple(*wanted).batched(_BATCH):
            pass

    def epoch(number: int) -> None:
        for _ in itertools.islice(batches(Shards(folder, cache_gb=32), _BATCH, 0, number * steps), steps):
            pass

    baseline = manifest.count / seconds(stock)
    with mock.patch.dict(os.environ, TCM_CACHE=f"{inputs.scratch}/cache"):
        rates = [steps * _BATCH / seconds(lambda: epoch(number)) for number in range(2)]  # noqa: B023
    for name, rate in zip(("first-epoch", "later-epochs"), rates, strict=True):
        if name in inputs.names:
            yield Result(name, rate, baseline, "images/s", {"images": manifest.count})
