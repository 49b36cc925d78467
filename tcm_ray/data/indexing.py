"""Indexes others' WebDataset shards, one task a shard, so that training can read them where they lie.

Records go to a scratch file as they arrive, so memory does not grow with the samples.
"""

import contextlib
import dataclasses
import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tcm_ray.data import decoding, destination, layout, levels, manifest, sources, statistics, summary, writing
from tcm_ray.data.indexed import RECORD, labelled_checksum
from tcm_ray.data.layout import labels, splits
from tcm_ray.data.levels import Extent
from tcm_ray.data.listing import Choices, File, Label, Listing
from tcm_ray.data.manifest import Index, IndexedShard, Manifest
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.scratch import Scratch
from tcm_ray.data.summary import Survey
from tcm_ray.data.webdataset_shards import ShardSet
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import progress, say
from tcm_ray.runtime.parallel import Pool

_LONGEST_RUN = 16  # neighbours that stay together in the shuffle, and so cost one request
_FEWEST_RUNS = 1024
_RUNS_AT_ONCE = 4096
_MOST_NAMED = 1000  # unreadable samples in the report


@dataclass
class _Tally:
    """What is known of one shard, or of all so far."""

    moments: np.ndarray
    count: int = 0
    labels: Counter[tuple[str, Label]] = field(default_factory=Counter)  # by where and how they were written
    unlabelled: str = ""  # an example
    coloured: bool = False
    extents: list[Extent] = field(default_factory=list)
    unreadable: int = 0
    replaced: int = 0  # fewer, if some shard has nothing readable
    faults: dict[str, str] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    digest: bytes = b""

    def add(self, other: "_Tally") -> None:
        self.moments += other.moments
        self.count += other.count
        self.labels.update(other.labels)
        self.unlabelled = self.unlabelled or other.unlabelled
        self.coloured |= other.coloured
        self.extents = levels.merged(self.extents + other.extents)
        self.unreadable += other.unreadable
        self.replaced += other.replaced
        self.faults.update(list(other.faults.items())[: max(_MOST_NAMED - len(self.faults), 0)])
        self.left_out.update(other.left_out)
        self.digest = hashlib.sha256(self.digest + other.digest).digest()


def _no_moments(recipe: Recipe) -> np.ndarray:
    return np.zeros((2, recipe.size, recipe.size, 3), np.int64)


def index(found: ShardSet, folder: str, recipe: Recipe, pool: Pool, choices: Choices) -> Manifest:
    """Writes index.bin and, last, the manifest."""
    with contextlib.closing(Scratch()) as scratch:
        tally = _index_all(found.files, recipe, pool, choices, scratch)
        chosen, again = (recipe.levels, False) if recipe.levels else levels.choose(tally.extents)
        if again:
            return index(found, folder, dataclasses.replace(recipe, levels=chosen), pool, choices)
        if tally.unreadable > tally.count - tally.replaced or not tally.count:
            total = tally.count - tally.replaced + tally.unreadable
            raise decoding.unusable(found.files[0].root, tally.faults, tally.unreadable, total)
        survey, numbers = _survey(tally, found)
        destination.mark_unfinished(folder)
        with storage.writing(storage.join(folder, manifest.INDEX)) as path, open(path, "wb") as file:
            file.writelines(_shuffled(scratch, tally.count, numbers))
    channels = survey.channels or 3
    described = (recipe.size, recipe.exact, chosen, channels, survey.class_names, tally.digest.hex())
    shards = tuple(IndexedShard(location=file.location, bytes=file.size) for file in found.files)
    made = Manifest(
        format_version=Manifest.CURRENT_VERSION,
        **statistics.from_moments(tally.moments[..., :channels], tally.count),
        class_names=survey.class_names,
        class_counts=survey.class_counts,
        fingerprint=hashlib.sha256(ascii(described).encode()).hexdigest()[:32],
        block_samples=writing.block_samples((recipe.size, recipe.size, channels)),
        shards=(),
        levels=chosen,
        index=Index(shards=shards, exact=recipe.exact, replaced=tally.replaced),
    )
    report = summary.report(survey, Listing(unreadable=tally.faults), 0, chosen) | {"replaced": tally.replaced}
    destination.finish(folder, made, report)
    say(f"{len(shards):,} shards are indexed, and will be read where they lie")
    for line in [*survey.lines(), *summary.outcome(tally.faults, tally.unreadable, "replaced", chosen)]:
        say(line)
    return made


def _index_all(files: list[File], recipe: Recipe, pool: Pool, choices: Choices, scratch: Scratch) -> _Tally:
    """In the scratch file, a record's label is its place among the tally's labels."""
    total = _Tally(_no_moments(recipe))
    places: dict[tuple[str, Label], int] = {}
    with progress("indexing", len(files), "shards") as bar:
        for number, (records, tally) in enumerate(pool.map(_index_shard, ((f, recipe, choices) for f in files))):
            total.add(tally)
            own = np.array([places.setdefault(label, len(places)) for label in tally.labels], np.int32)
            if len(places) > labels.MAX_CLASSES + 2:
                labels.numbering({label for _, label in places}, "", ())  # refuses, before memory runs out
            records = records.copy()
            records["shard"] = number
            records["label"] = own[records["label"]]
            scratch.append(records.tobytes())
            bar.advance(1)
    return total


def _survey(tally: _Tally, found: ShardSet) -> tuple[Survey, np.ndarray]:
    """With the class number of each of the tally's labels."""
    origins = sorted({origin for origin, label in tally.labels if label is not None})
    if len(origins) > 1:
        raise TcmError(f"some shards have labels in .cls files and others in JSON; {labels.NO_LABELS}")
    names, numbering = labels.numbering({label for _, label in tally.labels}, "".join(origins), ())
    numbers = np.array([numbering[label] for _, label in tally.labels], np.int32)
    counts = np.bincount(numbers + 1, list(tally.labels.values()), len(names) + 1).astype(np.int64).tolist()
    if names and counts[0]:
        raise labels.unlabelled(counts[0], tally.count, tally.unlabelled)
    notes = (*found.notes, *(f"left out {count:,}: {reason}" for reason, count in tally.left_out.items()))
    channels = 3 if tally.coloured else 1
    return Survey(tally.count, channels, names, tuple(counts[1:]), "".join(origins), notes=notes), numbers


def _shuffled(scratch: Scratch, count: int, numbers: np.ndarray) -> Iterator[bytes]:
    """The records in shuffled runs, so that shards sorted by class still give mixed blocks."""
    run = min(1 << max(count // _FEWEST_RUNS, 1).bit_length() - 1, _LONGEST_RUN)
    length = run * RECORD.itemsize
    order = np.random.Philox(key=0).random_raw(count // run).argsort(kind="stable")
    order = np.append(order, len(order))  # a short run comes last, so that no other straddles two blocks
    for start in range(0, len(order), _RUNS_AT_ONCE):
        content = b"".join(scratch.read(at * length, length) for at in order[start : start + _RUNS_AT_ONCE].tolist())
        records = np.frombuffer(content, RECORD).copy()
        records["label"] = numbers[records["label"]]
        records["checksum"] = labelled_checksum(records["checksum"], records["label"])
        yield records.tobytes()


def _index_shard(file: File, recipe: Recipe, choices: Choices) -> tuple[np.ndarray, _Tally]:
    """Decodes every sample once. A record's label is its place among the tally's labels."""
    if storage.size(file.location) is None:
        raise TcmError(f"{file.location}: cannot be read from every node; pack it with `tcm prepare`, onto S3")
    choices = dataclasses.replace(choices, split=splits.NONE)
    listing = sources.list_here([file], choices)
    chosen = layout.decide(listing, choices)
    values, origin = labels.given(chosen.entries, listing, chosen.table, choices, use_folders=False)
    order = sorted(range(len(values)), key=lambda row: chosen.entries[row].place)
    entries = [chosen.entries[row] for row in order]
    for entry in entries:
        if entry.offset is None or entry.page:
            raise TcmError(f"{entry.name}: cannot be read in place; pack these shards with `tcm prepare`")
    tally = _Tally(_no_moments(recipe), faults=dict(listing.unreadable))
    tally.left_out.update({reason: len(names) for reason, names in chosen.left_out.items()})
    records = np.zeros(len(entries), RECORD)
    records["offset"] = [entry.offset for entry in entries]
    records["length"] = [entry.size for entry in entries]
    digests = np.zeros((len(entries), 32), np.uint8)
    readable = np.zeros(len(entries), bool)

    def decode(rows: list[int]) -> None:
        found = decoding.items([entries[row] for row in rows], choices, recipe.size)
        for places, group in decoding.tasks(found, recipe.size, shares_disk=True):
            contents = decoding.fetch(group)
            pictures = decoding.decode([decoding.Item(content, 0) for content in contents], recipe)
            tally.moments += statistics.moments(pictures.pixels)
            tally.coloured |= pictures.coloured
            tally.extents += pictures.extents
            for place, content, fault in zip(places, contents, pictures.faults, strict=True):
                row = rows[place]
                if isinstance(content, TcmError):
                    raise TcmError(f"{file.location}: {content}")
                if fault:
                    tally.faults[entries[row].name] = fault
                readable[row] = not fault
                records["checksum"][row] = zlib.crc32(content)
                digests[row] = np.frombuffer(hashlib.sha256(content).digest(), np.uint8)

    decode(list(range(len(entries))))
    tally.unreadable = len(listing.unreadable) + int((~readable).sum())
    good = np.flatnonzero(readable)
    if not len(good):
        return records[:0], tally
    # An unreadable sample's place goes to the next readable one in its shard, or to the first.
    stand_ins = good[np.searchsorted(good, np.arange(len(entries))) % len(good)]
    replacements = stand_ins[~readable].tolist()
    decode(replacements)
    given = [(origin, values[order[row]]) for row in stand_ins.tolist()]
    tally.labels.update(given)
    places = {label: place for place, label in enumerate(tally.labels)}
    records = records[stand_ins]
    records["label"] = [places[label] for label in given]
    tally.count = len(records)
    tally.replaced = len(replacements)
    tally.unlabelled = next((entries[row].name for row in good.tolist() if values[order[row]] in (None, -1)), "")
    tally.digest = hashlib.sha256(digests[stand_ins].tobytes() + ascii(given).encode()).digest()
    return records, tally
