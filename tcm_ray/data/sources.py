"""From what was typed to the files that it stands for, and the listing of them all."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from tcm_ray.data import arrays, formats, manifest, named
from tcm_ray.data.listing import Choices, Entry, File, Listing, composed
from tcm_ray.data.scan import Scanner
from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import progress
from tcm_ray.method import objectives
from tcm_ray.runtime.parallel import Pool

_REQUESTS_AT_ONCE = 16
_TASK_BYTES = 8 << 20
_TASK_FILES = 1024
_MOST_ETAGS = 2000  # each costs a request


def concurrently[T, R](function: Callable[[T], R], items: Iterable[T], remote: bool) -> list[R]:
    """Maps over threads where each item waits for a request to S3."""
    if not remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


def locations(sources: list[str]) -> list[str]:
    """With brace patterns expanded, and named data sets fetched."""
    return sorted({location for source in sources for location in named.locations(source)})


def files(roots: list[str], ignore: str | None = None) -> list[File]:
    """The files in these locations, but for litter, earlier shards and runs, and the folder `ignore`."""
    found = []
    sizes = concurrently(storage.size, roots, storage.is_remote(roots[-1]))
    for number, (root, size) in enumerate(zip(roots, sizes, strict=True)):
        if size is None:
            names = _folder(root, ignore).items()
            found += [File(number, root, name, storage.join(root, name), length) for name, length in names]
            continue
        found.append(File(number, root, storage.name(root), root, size))
        for name in arrays.idx_label_names(storage.name(root)):
            location = storage.join(storage.parent(root), name)
            if length := storage.size(location):
                found.append(File(number, root, name, location, length))
    return found


def _folder(root: str, ignore: str | None) -> dict[str, int]:
    sizes = storage.list_files(root)
    if not sizes:
        raise MissingError(f"{root}: no such file, or an empty folder")
    if manifest.holds_shards(root):
        ours = manifest.read(root)
        if ours.index:
            raise TcmError(
                f"{root}: is only an index of other shards; pass those, such as {ours.index.shards[0].location}"
            )
        return {shard.name: shard.bytes for shard in ours.shards}
    passed_over = tuple(_own_folders(root, sizes, ignore))  # shards and runs are often kept beside the images
    wanted = (name for name in sizes if not name.startswith(passed_over))
    return {name: sizes[name] for name in wanted if not any(map(formats.is_litter, name.split("/")))}


def _own_folders(root: str, names: Iterable[str], ignore: str | None) -> Iterator[str]:
    if ignore and ignore.startswith(root + "/"):
        yield ignore.removeprefix(root + "/") + "/"
    for name in names:
        folder, _, base = name.rpartition("/")
        if folder and base in (manifest.NAME, manifest.UNFINISHED):
            if manifest.holds_shards(storage.join(root, folder)):
                yield folder + "/"
        elif folder and base == "metrics.jsonl":
            run, _, stage = folder.rpartition("/")
            yield (run if run and stage in objectives.stages() else folder) + "/"


def revision(source: str, ignore: str | None = None) -> str:
    """A digest of a source's names and sizes, with modification times or ETags. No file is read.

    A folder on S3 with thousands of files goes by names and sizes alone, which its listing gives.
    """
    if named.is_named(source):
        return source
    found = files(locations([source]), ignore)
    remote = storage.is_remote(source)

    def stamp(file: File) -> str:
        if remote:
            return storage.revision(file.location) if len(found) <= _MOST_ETAGS else ""
        return str(os.stat(file.location).st_mtime_ns) if file.size else ""  # a broken link has no size

    digest = hashlib.sha256()
    for file, changed in zip(found, concurrently(stamp, found, remote), strict=True):
        digest.update(ascii((file.source, file.name, file.size, changed)).encode())
    return digest.hexdigest()[:32]


def matching(name: str, patterns: Iterable[str]) -> str | None:
    """The first pattern that matches a run of a path's parts: `masks`, `*.gif` or `cats/blurred`."""
    path = f"/{composed(name)}/"
    spelt = ((pattern, composed(pattern).removeprefix("./").strip("/")) for pattern in patterns)
    return next((pattern for pattern, glob in spelt if fnmatchcase(path, f"*/{glob}[/#]*")), None)


def list_files(found: list[File], choices: Choices, pool: Pool) -> Listing:
    """Lists the files in parallel, where the pool can reach them. Excluded archives are not opened."""
    listing = Listing()
    for source, root in {file.source: file.root for file in found if file.name.startswith("shard-")}.items():
        if not root.endswith(".tar") and manifest.holds_shards(root) and (names := manifest.read(root).class_names):
            listing.class_names[source, ""] = names
    to_open = []
    for file in found:
        if formats.IMAGE_SUFFIX.search(file.name) and not formats.TIFF_SUFFIX.search(file.name):
            listing.entries += (_sharing(entry, listing) for entry, _ in Scanner(listing, choices).scan(file))
        elif pattern := matching(file.name, choices.exclude):
            listing.excluded[file.name] = pattern
        elif not file.name.endswith(".txt") or file.name.endswith(arrays.CIFAR_NAMES):
            to_open.append(file)
    reachable = pool.shares_disk or all(storage.is_remote(file.location) for file in to_open)
    tasks = ((group, choices) for group in _groups(to_open))
    with progress("listing", None) as bar:
        for part in pool.map(list_here, tasks) if reachable else (list_here(*task) for task in tasks):
            listing.add(part)
            bar.update(len(listing.entries))
    return listing


def _sharing(entry: Entry, listing: Listing) -> Entry:
    """Neighbours share one copy of their path, since there may be millions."""
    last = listing.entries[-1] if listing.entries else entry
    if (last.path, last.folders) != (entry.path, entry.folders):
        return entry
    return entry._replace(path=last.path, folders=last.folders)


def _groups(found: list[File]) -> Iterator[list[File]]:
    group: list[File] = []
    weight = 0
    for file in found:
        group.append(file)
        weight += file.size
        if weight >= _TASK_BYTES or len(group) == _TASK_FILES:
            yield group
            group = []
            weight = 0
    if group:
        yield group


def list_here(found: list[File], choices: Choices) -> Listing:
    """Lists the files in this process."""

    def one(file: File) -> Listing:
        part = Listing()
        part.entries = [entry for entry, _ in Scanner(part, choices).scan(file)]
        return part

    listing = Listing()
    for part in concurrently(one, found, storage.is_remote(found[0].location)):
        listing.add(part)
    return listing
