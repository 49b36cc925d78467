"""A block is a run of WebDataset samples inside a shard: the unit that is fetched, checked, decoded and cached.

Its PNGs are ordinary ones that all use the Up filter, so a whole block is filtered and unfiltered in one array
operation, several times faster than image by image.
"""

import json
import struct
import tarfile
import zlib
from typing import NamedTuple

import numpy as np

TAR_END = bytes(2 * tarfile.BLOCKSIZE)
_UP_FILTER = 2
# signature, IHDR and IDAT's start; IDAT's CRC and IEND
_BEFORE_PIXELS = 41
_AFTER_PIXELS = 16


class Samples(NamedTuple):
    """Images with their labels."""

    images: np.ndarray  # uint8 (N, H, W, C)
    labels: np.ndarray  # int64 (N,); −1 where there are none


def _chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def _member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)


def encode(first_key: int, samples: Samples, sources: list[str]) -> bytes:
    """The tar members of a run of samples, numbered from `first_key`."""
    count, height, width, channels = samples.images.shape
    filtered = np.full((count, height, 1 + width * channels), _UP_FILTER, np.uint8)
    filtered[..., 1:] = np.diff(samples.images.reshape(count, height, -1), axis=1, prepend=np.uint8(0))
    colour_type = 2 if channels == 3 else 0
    start = b"\x89PNG\r\n\x1a\n" + _chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, colour_type, 0, 0, 0))
    members = []
    for key, (rows, label, source) in enumerate(zip(filtered, samples.labels, sources, strict=True), first_key):
        deflate = zlib.compressobj(1, strategy=zlib.Z_RLE)
        image = start + _chunk(b"IDAT", deflate.compress(rows) + deflate.flush()) + _chunk(b"IEND", b"")
        members.append(_member(f"{key:09d}.png", image))
        if label >= 0:
            members.append(_member(f"{key:09d}.cls", b"%d" % label))
        members.append(_member(f"{key:09d}.json", json.dumps({"source": source}).encode()))
    return b"".join(members)


def decode(block: bytes, shape: tuple[int, int, int]) -> Samples:
    """The inverse of `encode`, for bytes that passed their checksum."""
    height, width, channels = shape
    filtered = []
    labels = []
    offset = 0
    while offset < len(block):
        suffix = block[offset + 10 : offset + 13]
        length = int(block[offset + 124 : offset + 135], 8)
        offset += tarfile.BLOCKSIZE
        if suffix == b"png":
            filtered.append(zlib.decompress(block[offset + _BEFORE_PIXELS : offset + length - _AFTER_PIXELS]))
        elif suffix == b"cls":
            labels.append(int(block[offset : offset + length]))
        offset += length + -length % tarfile.BLOCKSIZE
    images = np.frombuffer(b"".join(filtered), np.uint8).reshape(-1, height, 1 + width * channels)[..., 1:].copy()
    for row in range(1, height):
        images[:, row] += images[:, row - 1]
    return Samples(images.reshape(-1, *shape), np.array(labels or [-1] * len(images), np.int64))
