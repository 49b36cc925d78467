"""What a scan of the sources finds, beside the images' content."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tcm_ray.errors import TcmError

Split = Literal["train", "held-out"] | None
Content = bytes | np.ndarray | str  # a file, pixels, or a location that whoever decodes it reads
MAX_CLASSES = 100_000


def composed(name: str) -> str:
    """One spelling of a name: macOS stores accents apart from their letters."""
    return name if name.isascii() else unicodedata.normalize("NFC", name.encode(errors="replace").decode())


class Entry(NamedTuple):
    """One image, or a file on the way to some."""

    source: int
    name: str  # the path, through any archives
    folders: tuple[str, ...] = ()  # those on the path that could be classes
    split: Split = None
    label: int | None = None  # −1: stated to have none


Found = tuple[Entry, Content]


@dataclass
class ScanReport:
    source_names: list[str] = field(default_factory=list)
    source_folders: list[str] = field(default_factory=list)  # what each source's names are relative to
    labels: dict[tuple[int, str], int] = field(default_factory=dict)  # by source and name, with or without suffix
    listed_folders: list[tuple[int, str]] = field(default_factory=list)  # whose labels a dataset.json gives
    idx_labels: dict[str, np.ndarray] = field(default_factory=dict)  # by the name that an image file shares
    idx_counts: dict[str, int] = field(default_factory=dict)
    class_names: tuple[str, ...] = ()
    unreadable: dict[str, str] = field(default_factory=dict)  # with the reason
    ignored: list[str] = field(default_factory=list)
    held_out: int = 0

    def name_classes(self, names: Iterable[str], file: str) -> None:
        names = tuple(names)
        if self.class_names and names and names != self.class_names:
            raise TcmError(f"{file}: numbers its classes differently from an earlier file; prepare the two apart")
        self.class_names = names or self.class_names

    def idx_pair(self, source: int, name: str) -> str:
        """What an idx file of images and its file of labels share."""
        return re.sub(r"(images|labels|idx\d|ubyte|gz|[-._])+$", "", f"{self.source_folders[source]}/{name}")
