"""What a source holds, before anything is decided about it or decoded."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from tcm_ray.errors import TcmError

MAX_FILE_BYTES = 512 << 20
TOO_LARGE = f"past the limit of {MAX_FILE_BYTES >> 20} MB for one file"


@dataclass(frozen=True)
class Choices:
    """The options that settle a layout. Their defaults leave everything to be inferred."""

    labels: bool = True
    labels_from: str | None = None  # "folders", or a table's location
    label_column: str | None = None
    image_column: str | None = None
    split: str | None = None
    exclude: tuple[str, ...] = ()
    keep_masks: bool = False


class File(NamedTuple):
    """A file in storage."""

    source: int
    root: str  # the location of its source, which may be the file itself
    name: str  # relative to the source
    location: str
    size: int


class Part(NamedTuple):
    """A folder on the way to an image or, if packed, an archive or array."""

    name: str
    packed: bool = False


class BadLabel(NamedTuple):
    """A label that cannot be used. It is an error only if labels are wanted."""

    reason: str


Label = int | str | BadLabel | None  # −1: stated to have none


class Entry(NamedTuple):
    """One image, or a file on the way to some."""

    file: File
    name: str  # relative to the source, through any archives
    path: tuple[Part, ...] = ()  # from the root of the storage
    folders: tuple[str, ...] = ()  # those within the source that could be classes
    archive: str = ""  # the name of the innermost one around it
    size: int = 0  # in bytes
    offset: int | None = None  # in the file, if its bytes lie there as they are
    page: int = 0
    label: Label = None
    is_bare_array: bool = False  # of a kind that also holds features and statistics
    place: int = 0  # its number among the file's images

    @property
    def source(self) -> int:
        return self.file.source

    def within(self, name: str) -> "Entry":
        """What lies in an archive or array of this name."""
        return self._replace(path=(*self.path, Part(name, packed=True)), offset=None)

    def row(self, index: int, label: Label = None) -> "Entry":
        """One of the many images in an array or table."""
        return self._replace(name=f"{self.name}#{index:08d}", folders=(), size=0, label=label)


Content = bytes | np.ndarray | None  # None while only listing
Found = tuple[Entry, Content]
Name = tuple[int, str]  # a source's number, and a name in it


@dataclass
class Listing:
    """The images of some files, and all that was found beside them."""

    entries: list[Entry] = field(default_factory=list)
    class_numbers: dict[Name, int | BadLabel] = field(default_factory=dict)  # from .cls files and dataset.json
    listed_folders: dict[Name, BadLabel | None] = field(default_factory=dict)  # those with a dataset.json
    json_labels: dict[Name, Label] = field(default_factory=dict)  # from each sample's JSON, by name without suffix
    tables: dict[Name, bytes] = field(default_factory=dict)  # CSV and JSONL files
    array_labels: dict[str, Sequence[Label]] = field(default_factory=dict)  # by what idx or .npy files' names share
    array_counts: dict[str, int] = field(default_factory=dict)
    class_names: dict[Name, tuple[str, ...]] = field(default_factory=dict)  # by the start of the names they apply to
    columns: set[str] = field(default_factory=set)  # from which images or labels were taken
    locked: dict[Name, str] = field(default_factory=dict)  # archives whose images are listed but cannot be read
    unreadable: dict[str, str] = field(default_factory=dict)  # with the reason
    unsupported: dict[str, str] = field(default_factory=dict)  # with the way out
    excluded: dict[str, str] = field(default_factory=dict)  # files that were not opened, with the pattern
    ignored: list[str] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)  # for the summary

    def add(self, other: "Listing") -> None:
        for name, found in vars(other).items():
            ours = getattr(self, name)
            (ours.extend if isinstance(ours, list) else ours.update)(found)


def composed(name: str) -> str:
    """One spelling of a name: macOS stores accents apart from their letters."""
    return name if name.isascii() else unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def shared_start[T](paths: Iterable[tuple[T, ...]]) -> tuple[T, ...]:
    """The parts with which all of the paths begin."""
    levels = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in levels)


def as_label(value: Any, file: str) -> Label:
    """A class number or name from a cell of a table, an array or JSON."""
    match value:
        case None | "" | []:
            return -1
        case [only]:
            return as_label(only, file)
        case str():
            return value
        case int() | float() if float(value).is_integer():
            return int(value)
    return BadLabel(f"{file}: expected one class for each image, not {str(value)[:60]}")


def read_limited(file: IO[bytes], name: str) -> bytes:
    """All of a file, whose length may not be known beforehand."""
    pieces = []
    total = 0
    while piece := file.read(4 << 20):
        pieces.append(piece)
        total += len(piece)
        if total > MAX_FILE_BYTES:
            raise TcmError(f"{name}: {TOO_LARGE}")
    return b"".join(pieces)
