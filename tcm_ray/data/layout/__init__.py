"""Decides from a listing, for every kind of container alike, which images are training data and what their classes are.

Where the names allow two readings, the error names the option that settles it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tcm_ray.data import sources
from tcm_ray.data.layout import copies, label_tables, labels, masks, splits
from tcm_ray.data.layout.label_tables import TableContent
from tcm_ray.data.layout.labels import Classes
from tcm_ray.data.listing import Choices, Entry, Listing
from tcm_ray.errors import TcmError

_OUTNUMBERING = 10  # bare arrays are the data, rather than something computed from it, if they have so many more rows


@dataclass
class Layout:
    """The images to train on, by name, and those left out."""

    listing: Listing
    choices: Choices
    entries: list[Entry]
    left_out: dict[str, list[str]]  # names, by reason
    table: TableContent
    held_out: int = 0  # how many of them are of another split

    def leave_out(self, reasons: Iterable[str | None]) -> None:
        """Takes a reason, or None, for each entry."""
        kept = []
        for entry, reason in zip(self.entries, reasons, strict=True):
            if reason:
                self.left_out[reason].append(entry.name)
            else:
                kept.append(entry)
        self.entries = kept

    def drop_unreadable(self, faults: dict[Entry, str]) -> None:
        self.listing.unreadable.update((entry.name, fault) for entry, fault in faults.items())
        self.entries = [entry for entry in self.entries if entry not in faults] if faults else self.entries

    def classes(self) -> Classes:
        """The classes of the entries that are left."""
        return labels.classes(self.entries, self.listing, self.table, self.choices)


def decide(listing: Listing, choices: Choices) -> Layout:
    """Each step leaves some images out, and says why."""
    # By name, so that the order in which a folder or archive lists its files does not matter.
    entries = sorted(listing.entries, key=lambda entry: (entry.source, entry.name))
    layout = Layout(listing, choices, entries, defaultdict(list), TableContent())
    _exclude(layout)
    layout.leave_out(_beside_the_data(layout.entries))
    if not choices.keep_masks:
        layout.leave_out(masks.reasons(layout.entries))
    _choose_split(layout)
    layout.leave_out(copies.reasons(layout.entries))
    for source, archive in {(entry.source, entry.archive) for entry in layout.entries} & listing.locked.keys():
        raise TcmError(f"{archive}: {listing.locked[source, archive]}")
    for source, archive in listing.locked.keys() - {(entry.source, entry.archive) for entry in entries}:
        listing.unsupported[archive] = listing.locked[source, archive]
    if choices.image_column and not (listing.columns or layout.table.labels):
        raise TcmError(f"--image-column: no table or array has images under {choices.image_column!r}")
    return layout


def _exclude(layout: Layout) -> None:
    patterns = layout.choices.exclude
    if not patterns:
        return
    listing = layout.listing
    matches = [sources.matching(entry.name, patterns) for entry in layout.entries]
    for source, name in list(listing.tables):
        if pattern := sources.matching(name, patterns):
            listing.excluded[name] = pattern
            del listing.tables[source, name]
    for pattern in set(patterns) - {*matches, *listing.excluded.values()}:
        raise TcmError(f"--exclude {pattern} matches nothing; it takes a name or a path within the source")
    layout.leave_out(pattern and f"excluded by {pattern}" for pattern in matches)


def _beside_the_data(entries: list[Entry]) -> list[str | None]:
    """Arrays beside image files are features or copies; a few pictures beside large arrays are previews."""
    arrays = sum(entry.is_bare_array for entry in entries)
    if arrays > _OUTNUMBERING * (len(entries) - arrays):
        is_picture = (not (entry.is_bare_array or re.search(r"#\d{8}$", entry.name)) for entry in entries)
        return ["pictures beside arrays of many more images" if found else None for found in is_picture]
    return ["arrays beside the images" if entry.is_bare_array else None for entry in entries]


def _choose_split(layout: Layout) -> None:
    wanted = layout.choices.split
    before = len(layout.entries)
    by_path = splits.by_path(layout.entries, wanted)
    if by_path:
        layout.entries = by_path.entries
        layout.leave_out(by_path.reasons)
    layout.table = label_tables.read(layout.entries, layout.listing, layout.choices, split_by_path=bool(by_path))
    by_table = splits.by_table(layout.entries, layout.table.splits, wanted)
    if by_table:
        layout.leave_out(by_table)
    if not (by_path or by_table):
        splits.check_is_whole(layout.entries, wanted)
    layout.held_out = before - len(layout.entries)
