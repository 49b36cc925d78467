"""Finds an archive that lies beside its unpacked copy, by the names and sizes of its members."""

import re
from collections import Counter, defaultdict

from tcm_ray.data import formats
from tcm_ray.data.listing import Entry, Name, composed
from tcm_ray.errors import TcmError

_COMPRESSED_ROW = re.compile(r"\.(gz|xz|bz2)(?=#\d{8})")


def reasons(entries: list[Entry]) -> list[str | None]:
    """For each entry the reason to leave it out, or None."""
    members: dict[Name, list[Entry]] = defaultdict(list)
    for entry in entries:
        members[entry.source, entry.archive].append(entry)
    unpacked = [entry for (_, archive), inside in members.items() if not archive for entry in inside]
    archives = {name: inside for name, inside in members.items() if name[1]}
    stems = Counter(formats.unpacked_name(_location(inside[0], name[1])) for name, inside in archives.items())
    seen = _Seen()
    seen.add(unpacked if archives else [])
    copied = set()
    for name, inside in archives.items():
        if seen.holds(inside):
            copied.add(name)
        elif stems[formats.unpacked_name(_location(inside[0], name[1]))] > 1:  # a.tar beside a.zip
            seen.add(inside)
    plain = {(entry.source, entry.name) for entry in entries if "#" in entry.name}

    def reason(entry: Entry) -> str | None:
        if (entry.source, entry.archive) in copied:
            return f"{entry.archive}, which is there unpacked or packed again"
        name, is_compressed = _COMPRESSED_ROW.subn("", entry.name) if plain else ("", 0)
        return "compressed copies" if is_compressed and (entry.source, name) in plain else None

    return list(map(reason, entries))


def _location(entry: Entry, name: str) -> str:
    return entry.file.location.removesuffix(entry.file.name) + name


def _unpacked_locations(entry: Entry) -> list[str]:
    """Where unpacking puts a member: in a folder named after its archive, or beside the archive."""
    if not entry.archive:
        return [composed(_location(entry, entry.name))]
    archive = _location(entry, entry.archive)
    inner = entry.name.removeprefix(entry.archive)
    return [composed(folder + inner) for folder in (formats.unpacked_name(archive), archive.rpartition("/")[0])]


def _name_and_size(entry: Entry) -> tuple[str, int]:
    return composed(entry.name.rpartition("/")[2]), entry.size


class _Seen:
    def __init__(self) -> None:
        self._placed: set[tuple[str, int]] = set()
        self._anywhere: set[tuple[str, int]] = set()

    def add(self, entries: list[Entry]) -> None:
        self._placed.update((_unpacked_locations(entry)[0], entry.size) for entry in entries)
        self._anywhere.update(map(_name_and_size, entries))

    def holds(self, members: list[Entry]) -> bool:
        """Whether all of an archive's members were seen. The folder may be renamed, if their sizes tell them apart."""
        if not self._placed:
            return False
        sizes_differ = len({entry.size for entry in members}) > 1
        count = sum(
            (sizes_differ and _name_and_size(entry) in self._anywhere)
            or any((location, entry.size) in self._placed for location in _unpacked_locations(entry))
            for entry in members
        )
        if min(len(members), len(self._placed)) / 2 < count < len(members):
            archive = members[0].archive
            raise TcmError(
                f"{archive}: {count:,} of its {len(members):,} images are also there unpacked; pass only one of the "
                f"two, or leave one out, as with `tcm prepare --exclude {archive}`"
            )
        return count == len(members)
