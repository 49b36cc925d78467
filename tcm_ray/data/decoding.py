"""Fetches and decodes the images that a layout chose, in tasks for a pool."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tcm_ray.data import levels, pixels, sources
from tcm_ray.data.levels import Extent
from tcm_ray.data.listing import Choices, Entry, File, Listing
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.scan import Scanner
from tcm_ray.errors import MissingError, TcmError, UnreachableError
from tcm_ray.io import storage

_TASK_BYTES = 8 << 20
_TASK_IMAGES = 512
_GAP_BYTES = 256 << 10  # reading past this much costs less than another request


class Span(NamedTuple):
    """Bytes that whoever decodes them reads from storage."""

    location: str
    offset: int
    length: int


class Item(NamedTuple):
    """One image to decode."""

    content: bytes | np.ndarray | Span | TcmError  # the error is why it could not be fetched
    page: int


class Pictures(NamedTuple):
    """What a task made of its items."""

    pixels: np.ndarray  # uint8 (readable, size, size, 3); grey ones too, until all have been seen
    faults: list[str | None]  # for each item, why it is unreadable
    coloured: bool
    extents: list[Extent]


def read_spans(spans: Iterable[Span]) -> dict[Span, bytes]:
    """Reads neighbours in one request. A span past the end of its file is short."""
    runs: list[list[Span]] = []
    for span in sorted(set(spans)):
        last = runs[-1][-1] if runs else None
        if last and last.location == span.location and span.offset - last.offset - last.length < _GAP_BYTES:
            runs[-1].append(span)
        else:
            runs.append([span])

    def read(run: list[Span]) -> dict[Span, bytes]:
        location, start, _ = run[0]
        length = run[-1].offset + run[-1].length - start
        content = storage.read(location, start, length) if length or not storage.is_remote(location) else b""
        return {span: content[span.offset - start : span.offset - start + span.length] for span in run}

    return {span: content for run in runs for span, content in read(run).items()}


def items(entries: list[Entry], choices: Choices, size: int) -> Iterator[tuple[int, Item]]:
    """Each entry's place in the list, and its content, file by file. Only packed files are scanned again."""
    by_file: dict[File, list[int]] = defaultdict(list)
    for row, entry in enumerate(entries):
        by_file[entry.file].append(row)
    for file, rows in by_file.items():
        packed = {}
        for row in sorted(rows, key=lambda row: entries[row].place):
            entry = entries[row]
            if entry.offset is None:
                packed[entry.place] = row
            else:
                yield row, Item(Span(file.location, entry.offset, entry.size), entry.page)
        for entry, content in Scanner(Listing(), choices, read=True, size=size).scan(file) if packed else ():
            if entry.place in packed and entries[packed[entry.place]].name == entry.name and content is not None:
                yield packed.pop(entry.place), Item(content, entry.page)
                if not packed and len(rows) < _TASK_IMAGES // 8:  # a look at a few need not read the rest
                    break
        if packed:
            raise TcmError(f"{file.location}: changed while it was being read")


def tasks(found: Iterable[tuple[int, Item]], size: int, shares_disk: bool) -> Iterator[tuple[list[int], list[Item]]]:
    """Groups of a few megabytes. Local files are read here for workers that may not see them."""
    group: list[tuple[int, Item]] = []
    weight = 0

    def finished() -> tuple[list[int], list[Item]]:
        ready = [item for _, item in group]
        if not shares_disk:
            local = [
                i
                for i, (content, _) in enumerate(ready)
                if isinstance(content, Span) and not storage.is_remote(content.location)
            ]
            for index, content in zip(local, fetch([ready[index] for index in local]), strict=True):
                ready[index] = ready[index]._replace(content=content)
        return [row for row, _ in group], ready

    for row, item in found:
        is_next_page = bool(group and item.page)  # a stack's file is sent once for many pages
        limit = _TASK_BYTES + (_length(item) * 2 if is_next_page else 0)
        if weight >= limit or len(group) == _TASK_IMAGES:
            yield finished()
            group = []
            weight = 0
        weight += 3 * size**2 + (0 if group and item.page else _length(item))
        group.append((row, item))
    if group:
        yield finished()


def _length(item: Item) -> int:
    content = item.content
    if isinstance(content, Span):
        return content.length
    return 0 if isinstance(content, TcmError) else content.nbytes if isinstance(content, np.ndarray) else len(content)


def _read_or_skip(spans: list[Span]) -> dict[Span, bytes | TcmError]:
    """One file that may not be read is as an unreadable image, but an outage ends the work."""

    def read(same_file: list[Span]) -> dict[Span, bytes | TcmError]:
        try:
            return {**read_spans(same_file)}
        except UnreachableError:
            raise
        except MissingError:
            return dict.fromkeys(same_file, TcmError("a broken link, or removed meanwhile"))
        except TcmError as error:
            return dict.fromkeys(same_file, error)

    by_file = [list(group) for _, group in itertools.groupby(spans, lambda span: span.location)]
    remote = any(storage.is_remote(span.location) for span in spans)
    return {span: content for part in sources.concurrently(read, by_file, remote) for span, content in part.items()}


def fetch(group: list[Item]) -> list[bytes | np.ndarray | TcmError]:
    """Each item's content, or why it has none."""
    fetched = _read_or_skip([item.content for item in group if isinstance(item.content, Span)])
    return [fetched[item.content] if isinstance(item.content, Span) else item.content for item in group]


def decode(group: list[Item], recipe: Recipe) -> Pictures:
    """Fetches and decodes a task's items."""
    images = np.empty((len(group), recipe.size, recipe.size, 3), np.uint8)
    count = 0
    faults: list[str | None] = []
    coloured = False
    extents = []
    for content, item in zip(fetch(group), group, strict=True):
        try:
            if isinstance(content, TcmError):
                raise content
            image, extent = pixels.decode(content, recipe, item.page)
        except Exception as error:  # decoders raise nearly anything on a damaged file
            faults.append(str(error) or type(error).__name__)
            continue
        images[count] = image if image.ndim == 3 else image[..., None]
        count += 1
        faults.append(None)
        coloured |= image.ndim == 3
        extents += [extent] if extent else []
    return Pictures(images[:count], faults, coloured, levels.merged(extents))


def unusable(source: str, faults: dict[str, str], count: int, total: int) -> TcmError:
    """The error for a source with too many unreadable images, or with none at all."""
    if not faults:
        return TcmError(f"{source}: no images found")
    name, reason = next(iter(faults.items()))
    return TcmError(f"{source}: {count:,} of {total:,} images cannot be used ({name}: {reason})")
