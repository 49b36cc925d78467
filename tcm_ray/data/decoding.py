"""The first half of `prepare`: every image decoded once, into a scratch file."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import numpy as np

from tcm_ray.data import pixels
from tcm_ray.data.arrays import MAX_FILE_BYTES
from tcm_ray.data.scan_report import Content, Entry, Found, ScanReport
from tcm_ray.errors import MissingError, TcmError, UnreachableError
from tcm_ray.io import storage
from tcm_ray.io.console import progress
from tcm_ray.runtime.parallel import Pool

_TASK_BYTES, _TASK_IMAGES = 8 << 20, 512
_REMOTE_FILE_BYTES = 256 << 10  # a guess that keeps tasks short
_REMOTE_READERS = 16


class Spool:
    """Decoded images on disk, in the order found. Grey ones are stored as RGB, until all have been seen."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self.file, self.size = file, size
        self.entries: list[Entry] = []
        self.coloured = False

    def read(self, rows: Iterable[int], channels: int) -> np.ndarray:
        length = 3 * self.size**2
        content = b"".join(os.pread(self.file.fileno(), length, row * length) for row in rows)
        images = np.frombuffer(content, np.uint8).reshape(-1, self.size, self.size, 3)
        if channels == 1 and self.coloured:
            return (images @ np.array([0.299, 0.587, 0.114])).round().astype(np.uint8)[..., None]
        return np.ascontiguousarray(images[..., :channels])


def decode_all(found: Iterable[Found], recipe: pixels.Recipe, report: ScanReport, spool: Spool, pool: Pool) -> None:
    waiting: deque[list[Entry]] = deque()

    def tasks() -> Iterator[tuple[list[Content], pixels.Recipe]]:
        for group in _groups(found, recipe, pool.shares_disk):
            waiting.append([entry for entry, _ in group])
            yield [content for _, content in group], recipe

    with progress("reading", None) as bar:
        for content, coloured, faults in pool.map(_decode, tasks()):
            spool.file.write(content)
            spool.coloured |= coloured
            for entry, fault in zip(waiting.popleft(), faults, strict=True):
                if fault:
                    report.unreadable[entry.name] = fault
                else:
                    spool.entries.append(entry)
            bar.advance(len(faults))
    spool.file.flush()


def _groups(found: Iterable[Found], recipe: pixels.Recipe, shares_disk: bool) -> Iterator[list[Found]]:
    group: list[Found] = []
    weight = 0
    for entry, content in found:
        if not isinstance(content, str):
            weight += content.nbytes if isinstance(content, np.ndarray) else len(content)
        elif storage.is_remote(content):
            weight += _REMOTE_FILE_BYTES
        else:
            length = storage.size(content) or 0
            weight += length
            if not shares_disk and 0 < length <= MAX_FILE_BYTES:
                content = storage.read(content)
        group.append((entry, content))
        weight += 3 * recipe.size**2
        if weight >= _TASK_BYTES or len(group) == _TASK_IMAGES:
            yield group
            group, weight = [], 0
    if group:
        yield group


def _read(location: str) -> bytes:
    with storage.open_read(location) as file:
        if file.seek(0, os.SEEK_END) > MAX_FILE_BYTES:
            raise TcmError(f"past the limit of {MAX_FILE_BYTES >> 20} MB for one file")
        file.seek(0)
        return file.read()


def _decode(contents: list[Content], recipe: pixels.Recipe) -> tuple[bytes, bool, list[str | None]]:
    """The readable images' RGB bytes, whether any has colour, and for each the reason it was skipped."""
    images, coloured, faults = [], False, list[str | None]()
    with ThreadPoolExecutor(_REMOTE_READERS) as readers:  # a request to S3 takes longer than decoding its image
        fetched = {
            item: readers.submit(_read, item) for item in contents if isinstance(item, str) and storage.is_remote(item)
        }
    for content in contents:
        try:
            if isinstance(content, str):
                content = fetched.pop(content).result() if content in fetched else _read(content)
            image = pixels.square(content, recipe)
        except UnreachableError:
            raise
        except MissingError:
            faults.append("a broken link, or removed meanwhile")
        except Exception as error:  # decoders raise nearly anything on a damaged file
            faults.append(str(error) or type(error).__name__)
        else:
            coloured |= image.ndim == 3
            images.append((image if image.ndim == 3 else image[..., None].repeat(3, 2)).tobytes())
            faults.append(None)
    return b"".join(images), coloured, faults
