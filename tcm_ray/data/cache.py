"""Decoded blocks on this node's disk, shared by its workers and bounded in size.

A data set is one sparse file with a slot for each block, so the file system does the accounting. When the bound is
reached, other data sets go first; a data set never evicts itself, since epochs would then miss on every block.
The cache also leaves the disk room for checkpoints, and gives back what it holds when that room is short.
"""

import contextlib
import math
import os
import shutil
import threading
import zlib

import numpy as np
from filelock import FileLock

from tcm_ray.data.blocks import Samples
from tcm_ray.data.manifest import Manifest
from tcm_ray.io import storage

_PAGE = 4096
_CHECKSUM = 8
# of the disk, beside what the caller reserves
_FREE_SHARE = 0.1
_MOST_FREE_BYTES = 10 << 30


class BlockCache:
    """One data set's part of the cache."""

    def __init__(self, manifest: Manifest, limit_bytes: int) -> None:
        self._manifest = manifest
        self._limit = limit_bytes
        self._folder = storage.cache_folder("blocks")
        self._path = self._folder / f"{manifest.fingerprint}.blocks"
        self._reserved = 0
        self._path.touch()
        self._file = open(self._path, "r+b", buffering=0)  # noqa: SIM115 - lives as long as the cache
        self._processes = FileLock(self._folder / "lock")
        self._threads = threading.Lock()
        self._sample_bytes = 8 + math.prod(manifest.image_shape)
        self._slot = -(-(_CHECKSUM + manifest.block_samples * self._sample_bytes) // _PAGE) * _PAGE

    def reserve(self, size: int) -> None:
        """Keeps so many more bytes of the disk free, from now on."""
        self._reserved = size
        with self._threads, contextlib.suppress(OSError), self._processes:
            self._make_room()
            if self._lacking(0) > 0:
                self._file.truncate(0)

    def _lacking(self, wanted: int) -> float:
        disk = shutil.disk_usage(self._folder)
        return wanted + self._reserved + min(_FREE_SHARE * disk.total, _MOST_FREE_BYTES) - disk.free

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def get(self, block: int, revision: str) -> Samples | None:
        """The checksum fails for an empty slot, a torn write, and a shard that has changed since."""
        per_block = self._manifest.block_samples
        count = min(per_block, self._manifest.count - block * per_block)
        record = memoryview(os.pread(self._file.fileno(), _CHECKSUM + count * self._sample_bytes, block * self._slot))
        content = record[_CHECKSUM:]
        if record[:_CHECKSUM] != _checksum(content, revision):
            return None
        images = np.frombuffer(content, np.uint8, offset=8 * count).reshape(count, *self._manifest.image_shape)
        return Samples(images, np.frombuffer(content, np.int64, count))

    def put(self, block: int, revision: str, samples: Samples) -> None:
        content = samples.labels.tobytes() + samples.images.tobytes()
        with self._threads, contextlib.suppress(OSError), self._processes:  # a full disk only costs speed
            if self._make_room():
                os.pwrite(self._file.fileno(), _checksum(content, revision) + content, block * self._slot)

    def _make_room(self) -> bool:
        own = os.fstat(self._file.fileno()).st_blocks * 512 + self._slot
        others = {path: path.stat() for path in self._folder.glob("*.blocks") if path != self._path}
        used = own + sum(status.st_blocks * 512 for status in others.values())
        for path in sorted(others, key=lambda path: others[path].st_mtime):
            if used > self._limit or self._lacking(self._slot) > 0:
                path.unlink()
                used -= others[path].st_blocks * 512
        return used <= self._limit and self._lacking(self._slot) <= 0 and self._path.exists()


def _checksum(content: bytes | memoryview, revision: str) -> bytes:
    return b"TCM1" + zlib.crc32(content, zlib.crc32(revision.encode())).to_bytes(4, "little")
