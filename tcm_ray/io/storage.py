"""Files by location: a local path or an `s3://` URI. A written file appears whole or not at all."""

import errno
import functools
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import fences, s3

Location = str | os.PathLike[str]
PARTIAL = ".partial-"


def is_remote(location: str) -> bool:
    """Whether the location is on S3."""
    return location.startswith(s3.SCHEME)


def text(location: Location) -> str:
    """A location as it was given."""
    if not isinstance(location, str | os.PathLike):
        raise TcmError(f"expected a path or an s3:// URI, not a {type(location).__name__}")
    return os.fspath(location)


def absolute(location: Location) -> str:
    """The location as every process sees it, whatever its working directory. `~` and `$NAME` are expanded."""
    given = text(location)
    if not given.strip():
        raise TcmError("a location is empty")
    if "$" in given and not os.path.exists(given):
        given = os.path.expandvars(given)
        unset = re.search(r"(^|/)(\$\{?[A-Za-z_]\w*)", given)
        if unset and not os.path.exists(given[: unset.end()]):
            raise TcmError(f"{location}: the variable {unset[2].lstrip('${')} is not set")
    if is_remote(given):
        return given.rstrip("/")
    if "://" in given or re.match(r"(?i)(s3a?|gs|https?)(:|//)", given):
        raise TcmError(f"{given}: a location is a local path or an s3:// URI")
    return os.path.abspath(os.path.expanduser(given))


def is_inside(location: str, folder: str) -> bool:
    """Whether the location is the folder or lies below it, also by way of links."""
    if not is_remote(location):
        location = os.path.realpath(location)
        folder = os.path.realpath(folder)
    return f"{location}/".startswith(f"{folder}/")


def join(location: str, *names: str) -> str:
    """A location below another."""
    return "/".join([location.rstrip("/"), *names])


def name(location: str) -> str:
    """A location's last part."""
    return location.rstrip("/").rpartition("/")[2]


def parent(location: str) -> str:
    """The folder that holds a location."""
    return location.rstrip("/").rpartition("/")[0]


def cache_folder(*names: str) -> Path:
    """A folder on this node for what can be fetched or computed again. A read-only cache gets a passing stand-in."""
    root = os.environ.get("TCM_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tcm-ray")
    folder = Path(root, *names)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        stand_in = Path(_stand_in().name, *names)
        if not stand_in.exists():
            stand_in.mkdir(parents=True)
            for kept in folder.glob("*"):  # what was fetched before still serves
                if kept.suffix not in (".lock", ".blocks") and kept.name != "lock":
                    (stand_in / kept.name).symlink_to(kept)
        return stand_in
    return folder


@functools.cache
def _stand_in() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tcm-cache-", ignore_cleanup_errors=True)


def sha256(path: str | Path) -> str:
    """Of a local file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size(location: str) -> int | None:
    """A file's length, or None where there is no file."""
    if is_remote(location):
        return s3.size(location)
    return os.path.getsize(location) if os.path.isfile(location) else None


def exists(location: str) -> bool:
    """Whether there is a file, and not merely a folder."""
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
        with _space_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="tcm-") as folder:
            path = os.path.join(folder, name(location))
            yield path
            s3.upload(path, location, fences.guard(location))
        return
    target = Path(location)
    partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")
    if not target.parent.exists():
        fences.check(location)
    with _local_errors(location):
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
    try:
        with _space_errors(location):
            yield str(partial)
        fences.check(location)
        with _local_errors(location):
            partial.chmod(mode)  # safetensors makes its files private
            if durable:
                with open(partial, "rb") as file:
                    os.fsync(file.fileno())
            partial.replace(target)  # fails if the job was paused just now, and its successor has removed the file
    except MissingError:
        fences.check(location)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write(location: str, content: bytes, durable: bool = True) -> None:
    """Writes a file, whole or not at all."""
    if is_remote(location):
        s3.write(location, content, fences.guard(location))
        return
    with writing(location, durable) as path:
        Path(path).write_bytes(content)


def write_from(path: str, offset: int, content: bytes) -> None:
    """Writes into a local file in place. A successor replaces the file first, so a paused job cannot reach it."""
    with _local_errors(path), open(path, "r+b") as file:
        fences.check(path)
        file.seek(offset)
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def copy(source: str, destination: str) -> None:
    """Copies a file, whole or not at all."""
    with reading(source) as original, writing(destination) as path:
        shutil.copyfile(original, path)


def remove(location: str) -> None:
    """Removes a file, or a folder with all in it, if it is there. Of a link, only the link goes."""
    if is_remote(location):
        s3.remove(location, fences.guard(location))
        return
    if not os.path.lexists(location):
        return
    # By way of a folder that a successor would remove, so that a job which is paused after the check cannot go on.
    discarded = Path(location).with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")
    try:
        discarded.mkdir()
    except OSError:  # a full disk, which removing something is the way out of
        fences.check(location)
        shutil.rmtree(location) if os.path.isdir(location) and not os.path.islink(location) else os.unlink(location)
        return
    try:
        fences.check(location)
        with _local_errors(location):
            os.rename(location, discarded / "removed")
    except MissingError:
        fences.check(location)
    finally:
        shutil.rmtree(discarded, ignore_errors=True)


def remove_partial_files(folder: str) -> None:
    """Removes what another job had begun to write or remove below a local folder."""
    for parent, folders, files in os.walk(folder):
        for partial in (os.path.join(parent, name) for name in folders + files if name.startswith(PARTIAL)):
            shutil.rmtree(partial, ignore_errors=True)
            Path(partial).unlink(missing_ok=True)


@contextmanager
def _space_errors(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TcmError(f"{location}: {error.strerror}") from error


@contextmanager
def _local_errors(location: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise MissingError(f"{location}: no such file") from error
    except OSError as error:
        raise TcmError(f"{location}: {error.strerror}") from error
