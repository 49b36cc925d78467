"""Temporary files that say so when their disk is full."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tcm_ray.errors import TcmError
from tcm_ray.io import storage


class Scratch:
    """A file without a name, so that nothing is left behind after a kill. By default it is in the cache folder."""

    def __init__(self, folder: str | None = None) -> None:
        self._advice = "free some space there" + ("" if folder else ", or set TCM_CACHE to a folder on a larger disk")
        self._folder = folder or "the cache folder"
        with self._errors():
            self._folder = folder or str(storage.cache_folder("scratch"))
            self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TcmError(f"{self._folder}: cannot write scratch data ({error.strerror}); {self._advice}") from error

    def append(self, content: bytes) -> None:
        rest = memoryview(content)
        with self._errors():
            while rest:
                rest = rest[self.file.write(rest) :]

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self.file.fileno(), length, start)

    def close(self) -> None:
        self.file.close()
