"""Reading prepared shards, checked against their manifest."""

import zlib

import numpy as np

from tcm_ray.data import blocks, manifest
from tcm_ray.data.blocks import Samples
from tcm_ray.data.cache import BlockCache
from tcm_ray.errors import TcmError
from tcm_ray.io import storage


class Shards:
    def __init__(self, folder: str, cache_gb: float = 0) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)
        self.bytes_read = 0
        self._places = [(shard, index) for shard in self.manifest.shards for index in range(len(shard.block_ends))]
        self._cache = BlockCache(self.manifest, int(cache_gb * 2**30)) if cache_gb else None
        self._revisions: dict[str, str] = {}

    def leave_room(self, size: int) -> None:
        """Has the cache keep so many bytes of its disk free."""
        if self._cache:
            self._cache.reserve(size)

    def verify_sizes(self) -> None:
        """Finds a missing or short shard before training does."""
        sizes = storage.list_files(self.folder)
        for shard in self.manifest.shards:
            location = storage.join(self.folder, shard.name)
            if shard.name not in sizes:
                raise TcmError(f"{location}: this shard is missing")
            if sizes[shard.name] != shard.bytes:
                raise TcmError(f"{location}: has {sizes[shard.name]:,} bytes; the manifest says {shard.bytes:,}")

    def block(self, number: int) -> Samples:
        if self._cache is None:
            return self._fetch(number)
        name = self._places[number][0].name
        if name not in self._revisions:
            self._revisions[name] = storage.revision(storage.join(self.folder, name))
        samples = self._cache.get(number, self._revisions[name])
        if samples is None:
            samples = self._fetch(number)
            self._cache.put(number, self._revisions[name], samples)
        return samples

    def _fetch(self, number: int) -> Samples:
        shard, index = self._places[number]
        location, start = storage.join(self.folder, shard.name), shard.block_ends[index - 1] if index else 0
        length = shard.block_ends[index] - start
        content = storage.read(location, start, length)
        self.bytes_read += len(content)
        if len(content) < length:
            raise TcmError(f"{location}: is shorter than the manifest says")
        if zlib.crc32(content) != shard.block_checksums[index]:
            raise TcmError(f"{location}: has changed since it was prepared (checksum at byte {start:,})")
        return blocks.decode(content, self.manifest.image_shape)

    def rows(self, start: int, stop: int) -> Samples:
        """Samples in their stored order, which is already shuffled."""
        per_block = self.manifest.block_samples
        first = start // per_block
        parts = [self.block(number) for number in range(first, (stop - 1) // per_block + 1)]
        wanted = slice(start - first * per_block, stop - first * per_block)
        return Samples(*(np.concatenate(arrays)[wanted] for arrays in zip(*parts, strict=True)))
