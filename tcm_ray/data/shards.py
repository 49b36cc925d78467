"""Reading a data set by blocks, checked against its manifest: our own shards, or others' through their index."""

import zlib

import numpy as np

from tcm_ray.data import blocks, manifest
from tcm_ray.data.blocks import Samples
from tcm_ray.data.cache import BlockCache
from tcm_ray.data.indexed import IndexedBlocks
from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import TcmError
from tcm_ray.io import storage


class _OwnBlocks:
    """The blocks of shards that `prepare` wrote."""

    def __init__(self, folder: str, described: Manifest) -> None:
        self._folder = folder
        self._manifest = described
        self._places = [(shard, index) for shard in described.shards for index in range(len(shard.block_ends))]
        self.lengths = {storage.join(folder, shard.name): shard.bytes for shard in described.shards}
        self.bytes_read = 0
        self.is_worth_caching = True
        self.readers = 8 if storage.is_remote(folder) else 2

    def present_lengths(self) -> dict[str, int | None]:
        return {storage.join(self._folder, name): size for name, size in storage.list_files(self._folder).items()}

    def locations(self, number: int) -> list[str]:
        return [storage.join(self._folder, self._places[number][0].name)]

    def fetch(self, number: int) -> Samples:
        shard, index = self._places[number]
        location = storage.join(self._folder, shard.name)
        start = shard.block_ends[index - 1] if index else 0
        length = shard.block_ends[index] - start
        content = storage.read(location, start, length)
        self.bytes_read += len(content)
        if len(content) < length:
            raise TcmError(f"{location}: is shorter than the manifest says")
        if zlib.crc32(content) != shard.block_checksums[index]:
            raise TcmError(f"{location}: has changed since it was prepared (checksum at byte {start:,})")
        return blocks.decode(content, self._manifest.image_shape)


class Shards:
    """The data set in a folder. `described` stands in for a manifest that has not been written yet."""

    def __init__(self, folder: str, cache_gb: float = 0, described: Manifest | None = None) -> None:
        self.folder = folder
        self.manifest = described or manifest.read(folder)
        index = self.manifest.index
        self._blocks = IndexedBlocks(folder, self.manifest, index) if index else _OwnBlocks(folder, self.manifest)
        is_cached = cache_gb and self._blocks.is_worth_caching
        self._cache = BlockCache(self.manifest, int(cache_gb * 2**30)) if is_cached else None
        self._revisions: dict[str, str] = {}

    @property
    def bytes_read(self) -> int:
        return self._blocks.bytes_read

    @property
    def readers(self) -> int:
        """How many threads should fetch blocks."""
        return self._blocks.readers

    def leave_room(self, size: int) -> None:
        """Has the cache keep so many bytes of its disk free."""
        if self._cache:
            self._cache.reserve(size)

    def verify_sizes(self) -> None:
        """Finds a missing or short shard before training does."""
        present = self._blocks.present_lengths()
        for location, length in self._blocks.lengths.items():
            if present.get(location) is None:
                raise TcmError(f"{location}: this shard is missing")
            if present[location] != length:
                raise TcmError(f"{location}: has {present[location]:,} bytes; the manifest says {length:,}")

    def block(self, number: int) -> Samples:
        """One block's samples, from the cache if its shards have not changed."""
        if self._cache is None:
            return self._blocks.fetch(number)
        revision = " ".join(map(self._revision, self._blocks.locations(number)))
        samples = self._cache.get(number, revision)
        if samples is None:
            samples = self._blocks.fetch(number)
            self._cache.put(number, revision, samples)
        return samples

    def _revision(self, location: str) -> str:
        if location not in self._revisions:
            self._revisions[location] = storage.revision(location)
        return self._revisions[location]

    def rows(self, start: int, stop: int) -> Samples:
        """Samples in their stored order, which is already shuffled."""
        per_block = self.manifest.block_samples
        first = start // per_block
        parts = [self.block(number) for number in range(first, (stop - 1) // per_block + 1)]
        wanted = slice(start - first * per_block, stop - first * per_block)
        return Samples(*(np.concatenate(arrays)[wanted] for arrays in zip(*parts, strict=True)))
