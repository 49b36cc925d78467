"""The binary files of CIFAR-10 and MNIST."""

import codecs
import io
import math
import pickle
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tcm_ray.data.listing import Entry, Found, Listing, read_limited
from tcm_ray.data.pixels import MAX_PIXELS
from tcm_ray.errors import TcmError

CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
CIFAR_NAMES = ("batches.meta", "batches.meta.txt")
IDX_IMAGES = b"\0\0\x08\x03"
IDX_LABELS = b"\0\0\x08\x01"


def rows(file: IO[bytes], name: str, shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    """The rows of an array in C order, read one at a time."""
    if not 0 < math.prod(shape[1:]) <= MAX_PIXELS:
        raise TcmError(f"{name}: images of shape {shape[1:]} are empty or past the pixel limit")
    length = math.prod(shape[1:]) * dtype.itemsize
    for index in range(shape[0]):
        content = file.read(length)
        if len(content) < length:
            raise TcmError(f"{name}: cut short after {index:,} of {shape[0]:,} images")
        yield np.frombuffer(content, dtype).reshape(shape[1:])


class _Pickled:
    """Stands in for NumPy's array and type, and keeps what the pickle says of them."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts += state

    def content(self) -> bytes | bytearray:
        return max((part for part in self.parts if isinstance(part, bytes | bytearray)), key=len)


class _CifarUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Pickled
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and code in a file is never run")


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(content: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in _CifarUnpickler(io.BytesIO(content), encoding="bytes").load().items()}


def cifar(file: IO[bytes], entry: Entry, listing: Listing) -> Iterator[Found]:
    """The images of a batch, or the class names of the batches beside this file."""
    content = read_limited(file, entry.name)
    base = entry.name.rpartition("/")[2]
    if base in CIFAR_NAMES:
        names = content.decode("utf-8-sig").split() if base.endswith(".txt") else _unpickle(content)["label_names"]
        listing.class_names[entry.source, entry.name.removesuffix(base)] = tuple(map(_text, names))
        return
    if base.endswith(".bin"):
        if len(content) % 3073:
            raise TcmError(f"{entry.name}: cut short; CIFAR-10 records have 3,073 bytes")
        records: np.ndarray = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        planes = records[:, 1:]
        labels = records[:, 0].tolist()
    else:
        batch = _unpickle(content)
        planes = np.frombuffer(batch["data"].content(), np.uint8)
        labels = batch["labels"]
    entry = entry.within("test" if base.startswith("test") else "train")
    for index, (image, label) in enumerate(zip(planes.reshape(-1, 3, 32, 32), labels, strict=True)):
        yield entry.row(index, int(label)), image.transpose(1, 2, 0)


def array_location(entry: Entry) -> str:
    """Where an array lies, through any archives, given the array or one of its rows."""
    return entry.file.location.removesuffix(entry.file.name) + re.sub(r"#\d{8}$", "", entry.name)


def idx_pair(entry: Entry) -> str:
    """What an idx file of images and its file of labels share."""
    return re.sub(r"(images|labels|idx\d|ubyte|gz|[-._])+$", "", array_location(entry))


def idx_label_names(name: str) -> list[str]:
    """What the label file of this idx file could be called."""
    if not re.search(r"images[-._](idx3|ubyte)", name):
        return []
    plain = name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    spellings = (plain, plain.replace("-idx1", ".idx1"), plain.replace(".idx1", "-idx1"))
    return [spelling + suffix for spelling in dict.fromkeys(spellings) for suffix in ("", ".gz")]


def idx(file: IO[bytes], entry: Entry, listing: Listing, size: int) -> Iterator[Found]:
    """The images of an idx file, with 28×28 ones padded to a size of up to 32."""
    if file.read(4) == IDX_LABELS:
        listing.array_labels[idx_pair(entry)] = read_limited(file, entry.name)[4:]
        return
    shape = struct.unpack(">III", file.read(12))
    listing.array_counts[idx_pair(entry)] = shape[0]
    margin = size - 28 if shape[1:] == (28, 28) and 28 < size <= 32 else 0
    for index, image in enumerate(rows(file, entry.name, shape, np.dtype(np.uint8))):
        padded = np.zeros((shape[1] + margin, shape[2] + margin), np.uint8)
        padded[margin // 2 :, margin // 2 :][: shape[1], : shape[2]] = image
        yield entry.row(index), padded
