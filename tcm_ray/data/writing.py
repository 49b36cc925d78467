"""The second half of `prepare`: shuffled samples into shards."""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tcm_ray.data import blocks, statistics
from tcm_ray.data.blocks import Samples
from tcm_ray.data.manifest import Manifest, Shard
from tcm_ray.io import storage
from tcm_ray.io.console import progress
from tcm_ray.runtime.parallel import Pool

_BLOCK_BYTES = 1_600_000  # of pixels
_SHARD_BYTES = 32 << 20
_BLOCKS_IN_A_TASK = 4


def block_samples(shape: tuple[int, int, int]) -> int:
    """How many images of this shape a block holds."""
    return int(np.clip(_BLOCK_BYTES // np.prod(shape), 8, 128))


def write_shards(
    prefix: str,
    read_images: Callable[[int], Iterable[np.ndarray]],
    shape: tuple[int, int, int],
    labels: np.ndarray,
    sources: list[str],
    class_names: tuple[str, ...],
    pool: Pool,
    shard_samples: int | None = None,
) -> Manifest:
    """Writes `prefix`000000.tar and so on, and returns their manifest. `read_images` yields so many at a time."""
    count = len(labels)
    per_block = block_samples(shape)
    per_task = per_block * _BLOCKS_IN_A_TASK
    blocks_in_a_shard = max((shard_samples or _SHARD_BYTES // int(np.prod(shape))) // per_block, 1)
    fingerprint = hashlib.sha256(repr(shape).encode())
    moments = np.zeros((2, *shape), np.int64)

    def tasks() -> Iterator[tuple[int, Samples, list[str], int]]:
        for start, images in zip(range(0, count, per_task), read_images(per_task), strict=True):
            part = slice(start, start + per_task)
            samples = Samples(images, labels[part].astype(np.int64))
            fingerprint.update(samples.images.tobytes() + samples.labels.tobytes())
            yield start, samples, sources[part], per_block

    def encoded() -> Iterator[bytes]:
        for contents, sums in pool.map(_encode, tasks()):
            moments[:] += sums
            yield from contents

    shards = []
    stream = encoded()
    with progress("writing", count) as bar:
        for number, start in enumerate(range(0, count, blocks_in_a_shard * per_block)):
            location = f"{prefix}{number:06d}.tar"
            contents = list(itertools.islice(stream, blocks_in_a_shard))
            content = b"".join([*contents, blocks.TAR_END])
            storage.write(location, content)
            shard = Shard(
                name=storage.name(location),
                bytes=len(content),
                samples=min(blocks_in_a_shard * per_block, count - start),
                block_ends=tuple(itertools.accumulate(map(len, contents))),
                block_checksums=tuple(map(zlib.crc32, contents)),
            )
            shards.append(shard)
            bar.advance(shard.samples)
    return Manifest(
        **statistics.from_moments(moments, count),
        class_names=class_names,
        class_counts=tuple(np.bincount(labels, minlength=len(class_names)).tolist()) if class_names else (),
        fingerprint=fingerprint.hexdigest()[:32],
        block_samples=per_block,
        shards=tuple(shards),
    )


def _encode(first_key: int, samples: Samples, sources: list[str], per_block: int) -> tuple[list[bytes], np.ndarray]:
    """Blocks, and the images' moments."""
    parts = [slice(start, start + per_block) for start in range(0, len(sources), per_block)]
    images, labels = samples
    contents = [blocks.encode(first_key + p.start, Samples(images[p], labels[p]), sources[p]) for p in parts]
    return contents, statistics.moments(images)
