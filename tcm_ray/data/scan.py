"""Finds the images in folders, archives and array files, by content and layout. Nothing is extracted."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from tcm_ray.data import arrays, manifest
from tcm_ray.data.scan_report import Entry, Found, ScanReport, Split, composed
from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage
from tcm_ray.io.documents import parse_json

MAX_NESTING = 8  # archives and compressions, one inside another
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jfif|mpo|png|webp|gif|bmp|tiff?|p[bgp]m|jp2|avif|hei[cf])$", re.IGNORECASE)
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(hei|mif1|avif)", re.DOTALL)
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "@eadir"}
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_DOCUMENT_SUFFIX = re.compile(r"\.(docx|xlsx|pptx|od[tsp]|epub|pages|key|numbers|jar|whl)$", re.IGNORECASE)

Opener = Callable[[], IO[bytes]]


def scan(sources: list[str], report: ScanReport, size: int, exclude: str | None = None) -> Iterator[Found]:
    """`exclude` is a folder to pass over: the destination, where it lies inside a source."""
    scanner = _Scanner(report, size)
    for number, source in enumerate(sources):
        report.source_names.append(storage.name(source))
        is_file = storage.exists(source)
        report.source_folders.append(storage.parent(source) if is_file else source)
        if is_file:
            yield from scanner.file(Entry(number, storage.name(source)), lambda: storage.open_read(source), 0)  # noqa: B023
            continue
        names = list(storage.list_files(source))
        if not names:
            raise MissingError(f"{source}: no such file, or an empty folder")
        if manifest.holds_shards(source):
            shards = manifest.read(source)
            names = [shard.name for shard in shards.shards]
            report.name_classes(shards.class_names, source)
        # Shards prepared earlier, and runs, are often kept beside the images.
        ours = tuple(_own_folders(source, names, exclude))
        for name in names:
            if not name.startswith(ours):
                yield from scanner.loose_file(Entry(number, ""), name, storage.join(source, name))


def _own_folders(source: str, names: list[str], exclude: str | None) -> Iterator[str]:
    if exclude and exclude.startswith(source + "/"):
        yield exclude.removeprefix(source + "/") + "/"
    for name in names:
        folder, _, base = name.rpartition("/")
        if folder and base in (manifest.NAME, manifest.UNFINISHED):
            if manifest.holds_shards(storage.join(source, folder)):
                yield folder + "/"
        elif folder and base == "metrics.jsonl":
            yield folder + "/"


def archive_class(name: str) -> str | None:
    """The class that an archive's name could be. Numbered parts are not classes, but WordNet ids are."""
    stem = re.sub(r"(\.(tar|tgz|txz|tbz2?|zip|gz|xz|bz2))+$", "", name.rpartition("/")[2], flags=re.IGNORECASE)
    return None if stem[-1:].isdigit() and not re.fullmatch(r"n\d{8}", stem) else stem


def split_of(word: str) -> Split:
    if word.lower() in ("train", "training"):
        return "train"
    return "held-out" if word.lower() in ("test", "testing", "val", "valid", "validation", "t10k") else None


def _child(parent: Entry, path: str) -> Entry | None:
    """None for operating-system litter."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    if not parts or any(part.startswith(".") or part.lower() in _LITTER for part in parts):
        return None
    name = "/".join([parent.name, *parts] if parent.name else parts)
    return parent._replace(name=name, folders=(*parent.folders, *parts[:-1]))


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


@contextmanager
def _seekable(file: IO[bytes], depth: int) -> Iterator[IO[bytes]]:
    if depth == 0:
        yield file
        return
    with tempfile.TemporaryFile(dir=storage.cache_folder("scratch")) as copy:
        shutil.copyfileobj(file, copy)
        yield copy


class _Scanner:
    def __init__(self, report: ScanReport, size: int) -> None:
        self.report, self.size = report, size

    def loose_file(self, parent: Entry, path: str, location: str) -> Iterator[Found]:
        entry = _child(parent, path)
        if entry and _IMAGE_SUFFIX.search(path):
            yield entry, location
        elif entry:
            yield from self.file(entry, lambda: storage.open_read(location), 0, in_folder=True)

    def member(self, parent: Entry, path: str, length: int, opener: Opener, depth: int) -> Iterator[Found]:
        entry = _child(parent, path)
        if entry is None:
            return
        if not _IMAGE_SUFFIX.search(path):
            yield from self.file(entry, opener, depth + 1)
        elif length > arrays.MAX_FILE_BYTES:
            self.report.unreadable[entry.name] = f"past the limit of {arrays.MAX_FILE_BYTES >> 20} MB for one file"
        else:
            with opener() as file:
                yield entry, file.read()

    def file(self, entry: Entry, opener: Opener, depth: int, in_folder: bool = False) -> Iterator[Found]:
        if depth > MAX_NESTING:
            raise TcmError(f"{entry.name}: archives are nested past the limit of {MAX_NESTING}")
        try:
            with opener() as file:
                yield from self._by_content(file, entry, depth, nested=in_folder or "/" in entry.name)
        except MissingError:
            self.report.unreadable[entry.name] = "a broken link"
        except TcmError:
            raise
        except Exception as error:  # each format's library has its own errors
            raise TcmError(f"{entry.name}: damaged or cut short ({error or type(error).__name__})") from error

    def _by_content(self, file: Any, entry: Entry, depth: int, nested: bool) -> Iterator[Found]:
        base, start = entry.name.rpartition("/")[2], file.peek(512)[:512]
        if base.endswith(".cls") or base == "dataset.json":
            self._note_labels(file, entry)
            return
        if base.endswith((".json", ".txt")) and base not in arrays.CIFAR_NAMES and "/" in entry.name:
            return  # captions and metadata come with every sample of some shards
        # A file of many images may name its split: train-0001.tar, t10k-images-idx3-ubyte.
        whole = entry._replace(split=next(filter(None, map(split_of, re.split(r"[-_. ]", base))), entry.split))
        as_class = archive_class(base) if nested else None
        inside = whole._replace(folders=(*entry.folders, as_class)) if as_class else whole
        unpack = next((unpack for magic, unpack in _COMPRESSIONS.items() if start.startswith(magic)), None)
        if arrays.CIFAR_BATCH.fullmatch(base) or base in arrays.CIFAR_NAMES:
            yield from arrays.cifar(file, entry, self.report)
        elif start[257:262] == b"ustar":
            yield from self._tar(file, inside, depth)
        elif unpack:
            yield from self.file(entry, lambda: io.BufferedReader(unpack(file)), depth + 1, nested)
        elif start.startswith(b"PK\x03\x04") and not _DOCUMENT_SUFFIX.search(base):
            yield from self._zip(file, inside, depth)
        elif start.startswith(b"PAR1"):
            with _seekable(file, depth) as copy:
                yield from arrays.parquet(copy, whole, self.report)
        elif start[:4] in (arrays.IDX_IMAGES, arrays.IDX_LABELS):
            yield from arrays.idx(file, whole, self.report, self.size)
        elif _IMAGE_START.match(start) or _IMAGE_SUFFIX.search(base):
            yield entry, arrays.read_limited(file, entry.name)
        elif base.lower().endswith(".tar") and start:  # the oldest tar format has no magic
            yield from self._tar(file, inside, depth)
        elif re.search(r"\.(tar|tgz|zip|npz|parquet|tar\.gz|tar\.xz)$", base.lower()):
            raise TcmError(f"{entry.name}: damaged or empty; it does not hold what its name says")
        else:
            self.report.ignored.append(entry.name)

    def _tar(self, file: IO[bytes], entry: Entry, depth: int) -> Iterator[Found]:
        with tarfile.open(fileobj=file, mode="r|", tarinfo=_WholeTar) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                if member.isfile():
                    opener: Any = lambda: archive.extractfile(member)  # noqa: E731
                    yield from self.member(entry, member.name, member.size, opener, depth)
                elif _IMAGE_SUFFIX.search(member.name) and not member.isdir() and _child(entry, member.name):
                    self.report.unreadable[f"{entry.name}/{member.name}"] = "a link, not a file"
        while file.read(1 << 20):  # a compressed stream checks itself at its end
            pass

    def _zip(self, file: IO[bytes], entry: Entry, depth: int) -> Iterator[Found]:
        with _seekable(file, depth) as copy, zipfile.ZipFile(copy) as archive:
            if "arr_0.npy" in archive.namelist():
                yield from arrays.npz(archive, entry)
                return
            for member in archive.infolist():
                if member.flag_bits & 1:
                    raise TcmError(f"{entry.name}: is protected by a password")
                if not member.is_dir():
                    opener: Any = lambda: archive.open(member)  # noqa: B023, E731
                    yield from self.member(entry, _zip_name(member), member.file_size, opener, depth)

    def _note_labels(self, file: IO[bytes], entry: Entry) -> None:
        labels = self.report.labels
        if entry.name.endswith(".cls"):
            text = file.read(64).decode("utf-8-sig", "replace").strip()
            if not re.fullmatch(r"-1|\d+", text):
                raise TcmError(f"{entry.name}: expected a class number, not {text!r}")
            labels[entry.source, composed(entry.name.removesuffix(".cls"))] = int(text)
            return
        folder = entry.name.removesuffix("dataset.json")
        content = parse_json(arrays.read_limited(file, entry.name), entry.name, arrays.MAX_FILE_BYTES)
        if not isinstance(content, dict) or "labels" not in content:
            self.report.ignored.append(entry.name)
            return
        self.report.listed_folders.append((entry.source, folder))
        listed = content["labels"] or []
        for pair in listed.items() if isinstance(listed, dict) else listed:
            match pair:
                case (str(name), int() | float() | str() as label) if re.fullmatch(r"\d+(\.0)?", str(label)):
                    path = folder + name.replace("\\", "/").removeprefix("./")
                    labels[entry.source, composed(path)] = int(float(label))
                case _:
                    raise TcmError(f"{entry.name}: labels must be [name, class number] pairs, not {str(pair)[:80]}")


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename
