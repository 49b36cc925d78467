"""The second half of `prepare`: shuffled samples into shards, and last of all the manifest."""

import hashlib
import itertools
import zlib
from collections.abc import Callable, Iterator

import numpy as np

from tcm_ray.data import blocks
from tcm_ray.data.blocks import Samples
from tcm_ray.data.manifest import Manifest, Shard
from tcm_ray.io import pictures, storage
from tcm_ray.io.console import progress
from tcm_ray.runtime.parallel import Pool

PREVIEW = "preview.png"
_BLOCK_BYTES, _SHARD_BYTES = 1_600_000, 32 << 20  # of pixels
_BLOCKS_IN_A_TASK = 4


def write_shards(
    folder: str,
    read_images: Callable[[slice], np.ndarray],
    labels: np.ndarray,
    sources: list[str],
    class_names: tuple[str, ...],
    pool: Pool,
    shard_samples: int | None = None,
) -> Manifest:
    """Writes the shards and the preview, and returns the manifest that describes them."""
    count, preview = len(labels), read_images(slice(0, 64))
    storage.write(storage.join(folder, PREVIEW), pictures.png(pictures.grid(preview)))
    per_block = int(np.clip(_BLOCK_BYTES // preview[0].size, 8, 128))
    blocks_in_a_shard = max((shard_samples or _SHARD_BYTES // preview[0].size) // per_block, 1)
    fingerprint = hashlib.sha256(repr(preview.shape[1:]).encode())
    moments = np.zeros((2, *preview.shape[1:]), np.int64)

    def tasks() -> Iterator[tuple[int, Samples, list[str], int]]:
        for start in range(0, count, per_block * _BLOCKS_IN_A_TASK):
            part = slice(start, start + per_block * _BLOCKS_IN_A_TASK)
            samples = Samples(read_images(part), labels[part].astype(np.int64))
            fingerprint.update(samples.images.tobytes() + samples.labels.tobytes())
            yield start, samples, sources[part], per_block

    def encoded() -> Iterator[bytes]:
        for contents, sums in pool.map(_encode, tasks()):
            moments[:] += sums
            yield from contents

    shards, stream = [], encoded()
    with progress("writing", count) as bar:
        for number, start in enumerate(range(0, count, blocks_in_a_shard * per_block)):
            name, contents = f"shard-{number:06d}.tar", list(itertools.islice(stream, blocks_in_a_shard))
            content = b"".join([*contents, blocks.TAR_END])
            storage.write(storage.join(folder, name), content)
            shard = Shard(
                name=name,
                bytes=len(content),
                samples=min(blocks_in_a_shard * per_block, count - start),
                block_ends=tuple(itertools.accumulate(map(len, contents))),
                block_checksums=tuple(map(zlib.crc32, contents)),
            )
            shards.append(shard)
            bar.advance(shard.samples)
    mean, mean_square = moments[0] / count / 127.5, moments[1] / count / 127.5**2
    return Manifest(
        count=count,
        size=preview.shape[1],
        channels=preview.shape[3],
        class_names=class_names,
        class_counts=tuple(np.bincount(labels, minlength=len(class_names)).tolist()) if class_names else (),
        channel_means=tuple((mean.mean((0, 1)) - 1).round(6).tolist()),
        deviation=round(max(mean_square.mean() - mean.mean() ** 2, 0) ** 0.5, 6),
        spread=round(max((mean_square - mean**2).mean(), 0) ** 0.5, 6),
        fingerprint=fingerprint.hexdigest()[:32],
        block_samples=per_block,
        shards=tuple(shards),
    )


def _encode(first_key: int, samples: Samples, sources: list[str], per_block: int) -> tuple[list[bytes], np.ndarray]:
    """Blocks, and each pixel's sum and sum of squares."""
    parts = [slice(start, start + per_block) for start in range(0, len(sources), per_block)]
    images, labels = samples
    contents = [blocks.encode(first_key + p.start, Samples(images[p], labels[p]), sources[p]) for p in parts]
    return contents, np.stack([images.sum(0, np.int64), np.square(images, dtype=np.uint16).sum(0, np.int64)])
