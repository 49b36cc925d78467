"""The classes that folders give, and the folders that only keep directories small."""

import itertools
import re
from collections import defaultdict

from tcm_ray.data import formats, words
from tcm_ray.data.listing import Entry, composed, shared_start
from tcm_ray.errors import TcmError

_PART = re.compile(r"(.*[-_ ])?(part|batch|chunk|shard|split|fold|folder|dir|vol|volume|set|images?|imgs?)[-_ ]?\d+")
_NUMBERED_STORE = re.compile(r"(^|/)\d{5}/(img\d{8}|\d{9})\.\w+$")  # how StyleGAN's tool and img2dataset file images
_BUCKET_SIZES = (100, 500, 1000, 2000, 5000, 10_000, 100_000)


def classes(entries: list[Entry], literally: bool) -> tuple[list[str | None], str | None]:
    """Each entry's top folder, and an example of any buckets that were passed over. `literally`, there are none."""
    paths = [entry.folders for entry in entries]
    bucket = None
    while True:
        tops, paths, wrappers = _top_folders(entries, paths)
        found = _or_sources(entries, tops, wrappers)
        if literally or not _are_buckets(entries, found):
            return [top and composed(top) for top in found], bucket
        bucket = bucket or next(filter(None, found))
        if not any(tops):
            return tops, bucket
        paths = [path[1:] for path in paths]


def _top_folders(
    entries: list[Entry], paths: list[tuple[str, ...]]
) -> tuple[list[str | None], list[tuple[str, ...]], dict[int, tuple[str, ...]]]:
    """The first folders and the paths, below the wrappers that surround all of a source's images; and those."""
    distinct = defaultdict(set)
    for entry, path in zip(entries, paths, strict=True):
        distinct[entry.source].add(path)
    wrappers = {source: shared_start(found) for source, found in distinct.items()}
    below = [path[len(wrappers[entry.source]) :] for entry, path in zip(entries, paths, strict=True)]
    return [path[0] if path else None for path in below], below, wrappers


def _or_sources(entries: list[Entry], tops: list[str | None], wrappers: dict[int, tuple[str, ...]]) -> list[str | None]:
    """A source with no folders is itself a class, which counts if there are other sources."""
    with_folders = {entry.source for entry, top in zip(entries, tops, strict=True) if top}
    whole: dict[int, str | None] = {}
    for entry in entries:
        source = entry.source
        name = entry.file.root.rpartition("/")[2]
        if source not in whole and source not in with_folders and entry.name != name:
            own = formats.archive_class(name) if entry.name.startswith(name + "/") else name
            whole[source] = wrappers[source][-1] if wrappers[source] else own
    return [top or whole.get(entry.source) for entry, top in zip(entries, tops, strict=True)]


def _are_buckets(entries: list[Entry], tops: list[str | None]) -> bool:
    names = {top for top in tops if top}
    if len(names) < 2:
        return False
    if all(_PART.fullmatch(name.lower()) or words.split_of(name) == ("train", ()) for name in names):
        return True
    if not all(re.fullmatch(r"[0-9a-f]+|\d+[-_]\d+", name) for name in names):
        return False
    filed = [(top, entry.name.rpartition("/")[2].rpartition(".")[0]) for entry, top in zip(entries, tops, strict=True)]
    if all(top and stem.startswith(top) and re.fullmatch(r"[0-9a-f-]{16,}", stem) for top, stem in filed):
        return any(not stem.isdigit() for _, stem in filed)  # by the start of a hash
    if all(_NUMBERED_STORE.search(entry.name) for entry in entries) or _are_thousands(names):
        return True
    numbered = [(top or "", re.fullmatch(r"\D*(\d{1,18})", stem)) for top, stem in filed]
    if not all(number and re.fullmatch(r"\d+([-_]\d+)?", top) for top, number in numbered):
        return False
    return _follow_from_numbers([(top, int(number[1])) for top, number in numbered if number])


def _are_thousands(names: set[str]) -> bool:
    """00000, 01000, 02000."""
    padded = len(set(map(len, names))) == 1 and any(name.startswith("00") for name in names)
    return padded and all(name.isdigit() and int(name) % 1000 == 0 for name in names)


def _follow_from_numbers(filed: list[tuple[str, int]]) -> bool:
    """Whether each file's number says which folder it is in."""
    starts = {top: int(re.split("[-_]", top)[0]) for top, _ in filed}
    ordered = sorted(set(starts.values()))
    step = min((later - earlier for earlier, later in itertools.pairwise(ordered)), default=0)
    if step >= 100 and all(0 <= number - starts[top] <= step for top, number in filed):
        return True
    for size in _BUCKET_SIZES:
        if all(number // size == starts[top] for top, number in filed):
            if min(map(len, starts)) > 2:
                return True
            if size >= 1000:
                raise TcmError(
                    f"the folders {', '.join(sorted(starts)[:3])}, … could be classes, or hold {size:,} files each by "
                    "number; pass `tcm prepare` --labels-from folders, or --no-labels"
                )
        if min(map(len, starts)) > 2 and all(number % size == starts[top] for top, number in filed):
            return any(number >= size for _, number in filed)
    return False
