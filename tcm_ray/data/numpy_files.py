"""Images in .npy and .npz files. Their shapes say whether an array is one image, many, or something else."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from tcm_ray.data import arrays, words
from tcm_ray.data.listing import BadLabel, Choices, Entry, Found, Label, Listing, as_label, read_limited
from tcm_ray.errors import TcmError

NPY_START = b"\x93NUMPY"
_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 5  # anything shorter is taken for channels
_MAX_ASPECT = 4  # of a matrix that is taken for a grey image, rather than for rows of features
_LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}
_SHAPES = "images are numbers of shape (N, H, W), (N, H, W, C), (N, C, H, W), or one of those without N"


class _Header(NamedTuple):
    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype

    def stacked(self, labelled: bool = False) -> tuple[int, ...] | None:
        """The shape with the images along its first axis, or None if these are no images."""
        shape = self.shape
        if self.dtype.kind not in "buif":
            return None
        match shape:
            case (height, width) if min(shape) >= _LEAST_SIDE and max(shape) <= _MAX_ASPECT * min(shape):
                return 1, height, width
            case (first, _, last) if not labelled and (last in _CHANNELS or first == 3):
                return 1, *shape
            case (_, _, _):
                return shape
            case (_, first, _, last) if last in _CHANNELS or first in (1, 3):
                return shape
        return None


def _header(file: IO[bytes]) -> _Header:
    version = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    return _Header(*read(file))


def _whole(file: IO[bytes], header: _Header, name: str) -> np.ndarray:
    values = np.frombuffer(read_limited(file, name), header.dtype, math.prod(header.shape))
    return values.reshape(header.shape, order="F" if header.column_major else "C")


def _images(file: IO[bytes], header: _Header, entry: Entry, labels: list[Label] | None) -> Iterator[Found]:
    shape = header.stacked(labelled=labels is not None and len(labels) == header.shape[0]) or ()
    if labels is not None and len(labels) != shape[0]:
        labels = [mismatch(entry.name, shape[0], labels)]
    if header.column_major:
        images = iter(_whole(file, header, entry.name).reshape(shape))
    else:
        images = arrays.rows(file, entry.name, shape, header.dtype)
    for index, image in enumerate(images):
        if image.ndim == 3 and image.shape[2] not in _CHANNELS:
            image = image.transpose(1, 2, 0)
        label = labels[index % len(labels)] if labels else None
        if shape == header.shape:
            yield entry.row(index, -1 if label is None and not entry.is_bare_array else label), image
        else:  # like an image file, it takes its class from its folder
            yield entry._replace(path=entry.path[:-1], label=label), image


def mismatch(name: str, count: int, labels: Sequence[Label]) -> BadLabel:
    """The fault of an array whose labels do not number as many as its images."""
    if labels and isinstance(labels[0], BadLabel):
        return labels[0]
    return BadLabel(f"{name}: has {count:,} images but {len(labels):,} labels")


def _labels(file: IO[bytes], header: _Header, name: str) -> list[Label]:
    if header.dtype.kind not in "buifU":
        return [BadLabel(f"{name}: labels must be numbers or text, not {header.dtype}; pickles are never run")]
    values = np.atleast_1d(_whole(file, header, name))
    is_one_hot = values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all()
    if is_one_hot and (values.sum(1) == 1).all():
        values = values.argmax(1)
    return [as_label(value, name) for value in values.tolist()]


def _says_labels(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words.words(name))


def _pair(name: str) -> str:
    """What the names of an array of images and of its labels share: `train` for train_images and y_train."""
    others = (word for word in words.words(name) if word not in {*_LABEL_WORDS, "x", "data"})
    return " ".join(word for word in others if not words.is_images(word))


def npy_pair(entry: Entry) -> str:
    """What a .npy file of images and its file of labels share."""
    folder, _, base = arrays.array_location(entry).rpartition("/")
    return f"{folder}/{_pair(base)}"


def npy(file: IO[bytes], entry: Entry, listing: Listing) -> Iterator[Found]:
    """The images of a .npy file. One that is named as labels is noted for the array beside it."""
    base = entry.name.rpartition("/")[2]
    header = _header(file)
    if _says_labels(base) and len(header.shape) <= 2 and not (header.stacked() and min(header.shape) > 100):
        listing.array_labels[npy_pair(entry)] = _labels(file, header, entry.name)
    elif shape := header.stacked():
        if shape == header.shape:
            listing.array_counts[npy_pair(entry)] = shape[0]
        yield from _images(file, header, entry._replace(is_bare_array=True), None)
    else:
        listing.unsupported[entry.name] = f"an .npy array of {header.dtype} {header.shape}; {_SHAPES}"


def npz(archive: zipfile.ZipFile, entry: Entry, listing: Listing, choices: Choices) -> Iterator[Found]:
    """The images of an .npz file: `arr_0` with `arr_1`, or named arrays such as train_images with train_labels."""
    headers = {}
    for member in archive.namelist():
        if member.endswith(".npy"):
            with archive.open(member) as file:
                headers[member.removesuffix(".npy")] = _header(file)
    chosen = _image_arrays(headers, entry, choices)
    if not chosen:
        held = ", ".join(f"{name} {header.dtype} {header.shape}" for name, header in list(headers.items())[:4])
        listing.unsupported[entry.name] = f"an .npz file with {held}; {_SHAPES}"
    for name in chosen:
        paired = (other for other in headers if other not in chosen and _says_labels(other))
        usual = "arr_1" if name == "arr_0" else next((other for other in paired if _pair(other) == _pair(name)), None)
        label_array = choices.label_column or usual
        labels = None
        if label_array in headers and len(headers[label_array].shape) <= 2:
            with archive.open(f"{label_array}.npy") as file:
                labels = _labels(file, _header(file), entry.name)
            listing.columns.add(label_array)
        listing.columns.add(name)
        found = entry._replace(is_bare_array=name != "arr_0")
        if len(chosen) > 1:
            found = found.within(name)._replace(name=f"{entry.name}/{name}")
        with archive.open(f"{name}.npy") as file:
            yield from _images(file, _header(file), found, labels)


def _image_arrays(headers: dict[str, _Header], entry: Entry, choices: Choices) -> list[str]:
    shaped = [name for name, header in headers.items() if header.stacked()]
    if choices.image_column or "arr_0" in headers:
        return [name for name in shaped if name == (choices.image_column or "arr_0")]
    likely = [name for name in shaped if not _says_labels(name) and not re.fullmatch("mu|sigma(_s)?", name)]
    by_split = [name for name in likely if words.split_of(name) and not any(map(words.is_masks, words.words(name)))]
    if by_split or not likely:
        return by_split
    if name := words.image_column(likely):
        return [name]
    raise TcmError(f"{entry.name}: has the arrays {', '.join(likely[:6])}; name the images with --image-column")
