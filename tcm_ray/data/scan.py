"""Finds the images in one file, by its content, through any archives. Nothing is extracted, and nothing decided."""

import bz2
import contextlib
import gzip
import io
import lzma
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from tcm_ray.data import arrays, arrow_files, formats, numpy_files, sidecars, tiffs
from tcm_ray.data.listing import MAX_FILE_BYTES, TOO_LARGE, Choices, Entry, File, Found, Listing, Part, read_limited
from tcm_ray.data.scratch import Scratch
from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage

MAX_NESTING = 8  # archives and compressions, one inside another
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, 93)  # 93: Zstandard
_DEFLATE64 = 9

Opener = Callable[[], IO[bytes]]


def outermost(file: File) -> Entry:
    """The entry for a file itself."""
    path = tuple(map(Part, file.location.split("/")[:-1]))
    return Entry(file, file.name, path, tuple(file.name.split("/")[:-1]), size=file.size, offset=0)


def _child(parent: Entry, path: str, size: int, offset: int | None) -> Entry | None:
    """None for operating-system litter."""
    *folders, base = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")] or ["."]
    if any(map(formats.is_litter, (*folders, base))):
        return None
    name = "/".join([parent.name, *folders, base])
    parts = (*parent.path, *map(Part, folders))
    return Entry(parent.file, name, parts, (*parent.folders, *folders), parent.name, size, offset)


class _WholeTar(tarfile.TarInfo):
    """tarfile takes a missing or broken header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError("it ends early") from error


@contextlib.contextmanager
def _seekable(file: IO[bytes], depth: int) -> Iterator[IO[bytes]]:
    if depth == 0:
        yield file
        return
    with contextlib.closing(Scratch()) as copy:
        while piece := file.read(1 << 20):
            copy.append(piece)
        yield copy.file


class Scanner:
    """Yields the same entries in the same order each time; with `read`, each comes with its content."""

    def __init__(self, listing: Listing, choices: Choices, read: bool = False, size: int = 0) -> None:
        self.listing = listing
        self.choices = choices
        self.read = read
        self.size = size

    def scan(self, file: File) -> Iterator[Found]:
        """The file's images. What lies beside them goes into the listing."""
        paths: dict[tuple[Any, ...], Any] = {}  # one copy of each, for millions of entries
        found = self._file(outermost(file), lambda: storage.open_read(file.location), 0)
        for place, (entry, content) in enumerate(found):
            path = paths.setdefault(entry.path, entry.path)
            folders = paths.setdefault(entry.folders, entry.folders)
            yield entry._replace(place=place, path=path, folders=folders), content

    def _file(self, entry: Entry, opener: Opener, depth: int) -> Iterator[Found]:
        if depth > MAX_NESTING:
            raise TcmError(f"{entry.name}: archives are nested past the limit of {MAX_NESTING}")
        if entry.name.endswith(".txt") and entry.archive and not entry.name.endswith(arrays.CIFAR_NAMES):
            return  # captions come with every sample of some shards
        try:
            if formats.IMAGE_SUFFIX.search(entry.name):
                yield from self._image(entry, opener)
            else:
                with opener() as file:
                    yield from self._by_content(file, entry, depth)
        except MissingError:
            self.listing.unreadable[entry.name] = "a broken link"
        except TcmError:
            raise
        except Exception as error:  # each format's library has its own errors
            raise TcmError(f"{entry.name}: damaged or cut short ({error or type(error).__name__})") from error

    def _image(self, entry: Entry, opener: Opener) -> Iterator[Found]:
        if entry.size > MAX_FILE_BYTES:
            self.listing.unreadable[entry.name] = TOO_LARGE
            return
        is_tiff = formats.TIFF_SUFFIX.search(entry.name)
        if not (self.read or is_tiff) or (entry.source, entry.archive) in self.listing.locked:
            yield entry, None
            return
        with opener() as file:
            content = file.read() if self.read or entry.archive else None
            pages = tiffs.pages(file if content is None else io.BytesIO(content)) if is_tiff else [0]
        for page in pages:
            yield entry._replace(name=f"{entry.name}#{page:08d}", page=page) if pages[1:] else entry, content

    def _by_content(self, file: Any, entry: Entry, depth: int) -> Iterator[Found]:
        listing = self.listing
        base = entry.name.rpartition("/")[2]
        start = file.peek(512)[:512]
        unpack = next((unpack for magic, unpack in _COMPRESSIONS.items() if start.startswith(magic)), None)
        if start.startswith(formats.LFS_START):
            if formats.CONTAINER_SUFFIX.search(base) or formats.TABLE_SUFFIX.search(base) or base.endswith(".arrow"):
                raise TcmError(f"{entry.name}: is {formats.LFS_POINTER}")
            listing.unsupported[entry.name] = formats.LFS_POINTER
        elif base.endswith(sidecars.SUFFIXES):
            sidecars.note(file, entry, listing, self.choices)
        elif formats.TABLE_SUFFIX.search(base) and entry.size <= MAX_FILE_BYTES:
            listing.tables[entry.source, entry.name] = read_limited(file, entry.name)
        elif arrays.CIFAR_BATCH.fullmatch(base) or base in arrays.CIFAR_NAMES:
            yield from arrays.cifar(file, entry, listing)
        elif start[257:262] == b"ustar":
            yield from self._tar(file, entry, depth)
        elif unpack:
            yield from self._file(entry._replace(offset=None), lambda: io.BufferedReader(unpack(file)), depth + 1)
        elif start.startswith(b"PK\x03\x04") and not formats.DOCUMENT_SUFFIX.search(base):
            yield from self._zip(file, entry, depth)
        elif formats.IMAGE_START.match(start):
            yield entry, read_limited(file, entry.name) if self.read else None
        else:
            yield from self._array_or_table(file, entry, depth, start)

    def _array_or_table(self, file: Any, entry: Entry, depth: int, start: bytes) -> Iterator[Found]:
        listing = self.listing
        base = entry.name.rpartition("/")[2]
        inside = entry.within(formats.unpacked_name(base).rsplit(".", 1)[0])
        if start.startswith(arrow_files.PARQUET_START):
            with _seekable(file, depth) as copy:
                yield from arrow_files.parquet(copy, inside, listing, self.choices, self.read)
        elif base.startswith("cache-") and base.endswith(".arrow"):  # `datasets` keeps what it computed beside the data
            listing.ignored.append(entry.name)
        elif start.startswith(arrow_files.ARROW_STREAM_START) and base.endswith((".arrow", ".arrows")):
            yield from arrow_files.arrow(file, inside, listing, self.choices, is_stream=True)
        elif start.startswith(arrow_files.ARROW_FILE_START):
            with _seekable(file, depth) as copy:
                yield from arrow_files.arrow(copy, inside, listing, self.choices, is_stream=False)
        elif start[:4] in (arrays.IDX_IMAGES, arrays.IDX_LABELS):
            yield from arrays.idx(file, inside, listing, self.size)
        elif start.startswith(numpy_files.NPY_START):
            yield from numpy_files.npy(file, inside, listing)
        elif base.lower().endswith(".tar") and start:  # the oldest tar format has no magic
            yield from self._tar(file, entry, depth)
        elif advice := formats.unsupported(base, start):
            listing.unsupported[entry.name] = advice
        elif formats.CONTAINER_SUFFIX.search(base):
            raise TcmError(f"{entry.name}: damaged or empty; it does not hold what its name says")
        else:
            listing.ignored.append(entry.name)

    def _tar(self, file: IO[bytes], entry: Entry, depth: int) -> Iterator[Found]:
        inside = _inside_archive(entry)
        can_skip = entry.offset is not None and not storage.is_remote(entry.file.location)  # S3 prefers one request
        with tarfile.open(fileobj=file, mode="r:" if can_skip else "r|", tarinfo=_WholeTar) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                offset = None if entry.offset is None or member.issparse() else entry.offset + member.offset_data
                child = _child(inside, member.name, member.size, offset)
                if child and member.isfile():
                    opener: Any = lambda: archive.extractfile(member)  # noqa: E731
                    yield from self._file(child, opener, depth + 1)
                elif child and formats.IMAGE_SUFFIX.search(member.name) and not member.isdir():
                    self.listing.unreadable[child.name] = "a link, not a file"
        while file.read(1 << 20):  # a compressed stream checks itself at its end
            pass

    def _zip(self, file: IO[bytes], entry: Entry, depth: int) -> Iterator[Found]:
        with _seekable(file, depth) as copy, zipfile.ZipFile(copy) as archive:
            base = entry.name.rpartition("/")[2]
            if base.lower().endswith(".npz") or "arr_0.npy" in archive.namelist():
                yield from numpy_files.npz(archive, entry.within(base.rsplit(".", 1)[0]), self.listing, self.choices)
                return
            inside = _inside_archive(entry)
            for member in archive.infolist():
                child = _child(inside, _zip_name(member), member.file_size, None)
                if child is None or member.is_dir():
                    continue
                if obstacle := _obstacle(member):  # its names are still of use: it may lie beside its unpacked copy
                    self.listing.locked[entry.source, entry.name] = obstacle
                if not obstacle or formats.IMAGE_SUFFIX.search(child.name):
                    opener: Any = lambda: archive.open(member)  # noqa: B023, E731
                    yield from self._file(child, opener, depth + 1)


def _inside_archive(entry: Entry) -> Entry:
    """An archive that is not itself a source is also a folder, which could be a class."""
    base = entry.name.rpartition("/")[2]
    inside = entry.within(formats.unpacked_name(base))
    as_class = formats.archive_class(base) if entry.archive or entry.file.location != entry.file.root else None
    return inside._replace(folders=(*entry.folders, as_class)) if as_class else inside


def _obstacle(member: zipfile.ZipInfo) -> str | None:
    if member.flag_bits & 1:
        return "is protected by a password; unpack it and pass the folder"
    if member.compress_type in _ZIP_METHODS:
        return None
    method = "Deflate64, as Windows does large zips" if member.compress_type == _DEFLATE64 else "a rare method"
    return f"is compressed with {method}; unpack it with `unzip` or 7-Zip and pass the folder"


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
