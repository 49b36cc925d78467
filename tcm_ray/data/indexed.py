"""Reads others' WebDataset shards where they lie, through index.bin: one record a sample, in shuffled order."""

import functools
import math
import zlib

import numpy as np

from tcm_ray.data import decoding, manifest, pixels, sources
from tcm_ray.data.blocks import Samples
from tcm_ray.data.decoding import Span
from tcm_ray.data.manifest import Index, Manifest
from tcm_ray.data.pixels import Recipe
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.runtime.parallel import cores

RECORD = np.dtype([("shard", "<u4"), ("offset", "<u8"), ("length", "<u4"), ("label", "<i4"), ("checksum", "<u4")])
_MOST_READERS = 16
_MOST_GROWTH = 4


def labelled_checksum(checksum: int | np.ndarray, label: int | np.ndarray) -> np.ndarray:
    """An image's CRC-32 with its label folded in, so that damage to the index is noticed too."""
    return np.asarray(checksum, np.uint32) ^ np.asarray(label, np.int32).view(np.uint32)


class IndexedBlocks:
    """Fetches a block's samples by byte range, checks them, and resizes them as `prepare` does."""

    def __init__(self, folder: str, described: Manifest, index: Index) -> None:
        self._index = storage.join(folder, manifest.INDEX)
        self._manifest = described
        self._shards = [shard.location for shard in index.shards]
        self._recipe = Recipe(described.size, index.exact, levels=described.levels)
        self._remote = storage.is_remote(self._shards[0])
        self._records = functools.lru_cache(maxsize=1 << 14)(self._read_records)
        self.lengths = {shard.location: shard.bytes for shard in index.shards}
        self.lengths[self._index] = described.count * RECORD.itemsize
        self.bytes_read = 0
        # Writing pixels many times the size of their files costs the first epoch more than later ones gain.
        pixel_bytes = described.count * math.prod(described.image_shape)
        self.is_worth_caching = pixel_bytes <= _MOST_GROWTH * sum(shard.bytes for shard in index.shards)
        self.readers = _MOST_READERS if self._remote else min(cores(), _MOST_READERS)

    def present_lengths(self) -> dict[str, int | None]:
        return dict(zip(self.lengths, sources.concurrently(storage.size, self.lengths, self._remote), strict=True))

    def locations(self, number: int) -> list[str]:
        return [self._shards[shard] for shard in np.unique(self._records(number)["shard"]).tolist()]

    def _read_records(self, number: int) -> np.ndarray:
        first = number * self._manifest.block_samples
        length = min(self._manifest.block_samples, self._manifest.count - first) * RECORD.itemsize
        content = storage.read(self._index, first * RECORD.itemsize, length)
        records = np.frombuffer(content[: len(content) // RECORD.itemsize * RECORD.itemsize], RECORD)
        if len(content) < length or records["shard"].max() >= len(self._shards):
            raise TcmError(f"{self._index}: is damaged or cut short")
        return records

    def fetch(self, number: int) -> Samples:
        records = self._records(number)
        spans = [Span(self._shards[shard], offset, length) for shard, offset, length, _, _ in records.tolist()]
        contents = decoding.read_spans(spans)
        checksums = labelled_checksum(records["checksum"], records["label"]).tolist()
        images = np.empty((len(records), *self._manifest.image_shape), np.uint8)
        for row, (span, checksum) in enumerate(zip(spans, checksums, strict=True)):
            content = contents[span]
            self.bytes_read += len(content)
            if len(content) < span.length:
                raise TcmError(f"{span.location}: is shorter than when it was indexed")
            if zlib.crc32(content) != checksum:
                raise TcmError(f"{span.location}: has changed since it was indexed (checksum at byte {span.offset:,})")
            image = pixels.square_of_sound(content, self._recipe)
            images[row] = image if image.ndim == 3 else image[..., None]
        return Samples(images, records["label"].astype(np.int64))
