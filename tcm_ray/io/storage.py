"""Files by location: a local path or an `s3://` URI. A written file appears whole or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import s3

Location = str | os.PathLike[str]


def is_remote(location: str) -> bool:
    return location.startswith(s3.SCHEME)


def absolute(location: Location) -> str:
    """The location as every process sees it, whatever its working directory."""
    text = os.fspath(location)
    if is_remote(text):
        return text.rstrip("/")
    if "://" in text:
        raise TcmError(f"{text}: a location is a local path or an s3:// URI")
    return os.path.abspath(os.path.expanduser(text))


def join(location: str, *names: str) -> str:
    return "/".join([location.rstrip("/"), *names])


def name(location: str) -> str:
    return location.rstrip("/").rpartition("/")[2]


def parent(location: str) -> str:
    return location.rstrip("/").rpartition("/")[0]


def cache_folder(*names: str) -> Path:
    """A folder on this node for what can be fetched or computed again."""
    root = os.environ.get("TCM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tcm-ray")
    folder = Path(root, *names)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def size(location: str) -> int | None:
    """A file's length, or None where there is no file."""
    if is_remote(location):
        return s3.size(location)
    return os.path.getsize(location) if os.path.isfile(location) else None


def exists(location: str) -> bool:
    return size(location) is not None


def revision(location: str) -> str:
    """Text that changes whenever the file does."""
    if is_remote(location):
        return s3.revision(location)
    with _local_errors(location):
        status = os.stat(location)
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def list_files(folder: str) -> dict[str, int]:
    """The size of every file below a folder, by relative name, sorted. Links are followed."""
    if is_remote(folder):
        return s3.list_files(folder)
    return dict(sorted(_walk(folder, "", frozenset()))) if os.path.isdir(folder) else {}


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[tuple[str, int]]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    with _local_errors(folder):
        entries = list(os.scandir(folder))
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
        elif entry.is_file():
            try:
                yield prefix + entry.name, entry.stat().st_size
            except FileNotFoundError:  # a concurrent writer's temporary file
                continue
        elif entry.is_symlink():  # broken: listed, so that a reader reports it
            yield prefix + entry.name, 0


def open_read(location: str) -> BinaryIO:
    """A seekable stream. A broken S3 connection resumes at its offset."""
    if is_remote(location):
        return s3.open_read(location)
    with _local_errors(location):
        return open(location, "rb")


def read(location: str, start: int = 0, length: int | None = None) -> bytes:
    """A file's bytes, or a range of them; short if the file ends first."""
    if is_remote(location):
        return s3.read(location, start, length)
    with open_read(location) as file:
        file.seek(start)
        return file.read(length or -1)


@contextmanager
def reading(location: str) -> Iterator[str]:
    """A local path with the file's content, for libraries that want one."""
    if not exists(location):
        raise MissingError(f"{location}: no such file")
    if not is_remote(location):
        yield location
        return
    with tempfile.TemporaryDirectory(prefix="tcm-") as folder:
        path = os.path.join(folder, name(location))
        s3.download(location, path)
        yield path


@contextmanager
def writing(location: str, durable: bool = True) -> Iterator[str]:
    """A local path to fill. It becomes the location when the block ends without an error.

    Unless `durable`, a power cut soon afterwards may still lose it.
    """
    if is_remote(location):
        with tempfile.TemporaryDirectory(prefix="tcm-") as folder:
            path = os.path.join(folder, name(location))
            yield path
            s3.upload(path, location)
        return
    target = Path(location)
    partial = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    with _local_errors(location):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
    try:
        yield str(partial)
        with _local_errors(location):
            partial.chmod(mode)  # safetensors makes its files private
            if durable:
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
            partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(location: str, content: bytes, durable: bool = True) -> None:
    if is_remote(location):
        s3.write(location, content)
        return
    with writing(location, durable) as path:
        Path(path).write_bytes(content)


def copy(source: str, destination: str) -> None:
    with reading(source) as original, writing(destination) as path:
        shutil.copyfile(original, path)


def remove(location: str) -> None:
    """Removes a file, or a folder with all in it, if it is there."""
    if is_remote(location):
        s3.remove(location)
    elif os.path.isdir(location):
        shutil.rmtree(location)
    else:
        Path(location).unlink(missing_ok=True)


@contextmanager
def _local_errors(location: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MissingError(f"{location}: no such file") from error
    except OSError as error:
        raise TcmError(f"{location}: {error.strerror}") from error
