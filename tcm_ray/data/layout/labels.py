"""Each image's class: the one that its container states, or else that of a table, its JSON or its folder."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tcm_ray.data import arrays, numpy_files
from tcm_ray.data.layout import folders
from tcm_ray.data.layout.label_tables import FOLDERS, TableContent
from tcm_ray.data.listing import BadLabel, Choices, Entry, Label, Listing, Name, composed
from tcm_ray.errors import TcmError

MAX_CLASSES = 100_000
NO_LABELS = "drop all classes with --no-labels (--no-conditional when training)"
STATED = "the source's own labels"
JSON = "each sample's JSON"


class Classes(NamedTuple):
    """The labels of some images."""

    labels: np.ndarray  # −1 for none
    names: tuple[str, ...] = ()
    origin: str = ""  # where the classes come from, or why there are none

    def missing(self) -> np.ndarray:
        """The places of images that have no class although others do."""
        return np.flatnonzero(self.labels < 0) if self.names else np.empty(0, np.int64)


def classes(entries: list[Entry], listing: Listing, table: TableContent, choices: Choices) -> Classes:
    """Numbers the labels that `given` finds."""
    values, origin = given(entries, listing, table, choices)
    names, numbers = numbering(set(values), origin, class_names(entries, listing) if origin == STATED else ())
    if not names and origin == FOLDERS:
        origin = ""
    return Classes(np.array([numbers[value] for value in values], np.int64), names, origin)


def given(
    entries: list[Entry], listing: Listing, table: TableContent, choices: Choices, use_folders: bool = True
) -> tuple[list[Label], str]:
    """Each entry's label as it was written, and where."""
    if not choices.labels:
        return [None] * len(entries), ""
    if choices.labels_from == FOLDERS:
        return [*folders.classes(entries, literally=True)[0]], FOLDERS
    origin = table.name if table.labels else JSON
    if table.labels:
        noted = [table.labels.get((entry.source, entry.name)) for entry in entries]
    else:
        noted = _beside(entries, listing.json_labels)
    if (choices.labels_from or choices.label_column) and any(map(_is_given, noted)):
        return noted, origin
    stated = _stated(entries, listing)
    if choices.label_column and not (any(entry.label is not None for entry in entries) and any(map(_is_given, stated))):
        raise TcmError(f"--label-column: no table, array or JSON gives labels under {choices.label_column!r}")
    if any(map(_is_given, stated)):
        return stated, STATED
    tops, bucket = folders.classes(entries, literally=False) if use_folders else ([None] * len(entries), None)
    by_folder: list[Label] = [top if label is None else None for top, label in zip(tops, stated, strict=True)]
    if len(set(by_folder) - {None}) > 1:
        _check_agreement(entries, by_folder, noted, origin)
        return by_folder, FOLDERS
    if table.doubt:
        raise TcmError(table.doubt)
    if any(map(_is_given, noted)):
        return noted, origin
    return [None] * len(entries), f"folders such as {bucket} only number the files" if bucket else ""


def _is_given(label: Label) -> bool:
    return label is not None and not (isinstance(label, int) and label < 0)


def _beside(entries: list[Entry], labels: Mapping[Name, Label]) -> list[Label]:
    """The labels that are filed under the entries' names, with or without their suffixes."""
    if not labels:
        return [None] * len(entries)

    def find(entry: Entry) -> Label:
        name = composed(re.sub(r"#\d{8}$", "", entry.name))
        label = labels.get((entry.source, name), labels.get((entry.source, name.rpartition(".")[0])))
        if label is None and name.rpartition("/")[2].count(".") > 1 and entry.archive:
            from webdataset.tariterators import base_plus_ext  # it imports torch, and few shards need it

            return labels.get((entry.source, base_plus_ext(name)[0]))  # 0001.image.jpg belongs with 0001.cls
        return label

    return list(map(find, entries))


def _stated(entries: list[Entry], listing: Listing) -> list[Label]:
    numbers = _beside(entries, listing.class_numbers)

    def find(entry: Entry, number: Label) -> Label:
        for (source, folder), fault in listing.listed_folders.items():
            if source == entry.source and entry.name.startswith(folder):
                number = fault or (-1 if number is None else number)
        if entry.label is not None:
            return entry.label
        return _of_row(entry, listing) if number is None and listing.array_counts else number

    stated = list(map(find, entries, numbers))
    listed = [name for name, number in listing.class_numbers.items() if _is_given(number)]
    if (
        listed
        and not any(map(_is_given, stated))
        and not any(map(_is_given, _beside(listing.entries, listing.class_numbers)))
    ):
        raise TcmError(f"labels are given for {listed[0][1]} and others, but match no image's name; {NO_LABELS}")
    return stated


def _of_row(entry: Entry, listing: Listing) -> Label:
    """From the idx or .npy file of labels that lies beside an array's."""
    pair = numpy_files.npy_pair(entry) if entry.is_bare_array else arrays.idx_pair(entry)
    file, _, row = entry.name.rpartition("#")
    if not file or pair not in listing.array_counts:
        return None
    labels = listing.array_labels.get(pair)
    if labels is not None and len(labels) != listing.array_counts[pair]:
        return numpy_files.mismatch(file, listing.array_counts[pair], labels)
    return -1 if labels is None else labels[int(row)]


def _check_agreement(entries: list[Entry], by_folder: list[Label], noted: list[Label], origin: str) -> None:
    """Labels that group the images as their folders do are only another spelling of them."""
    pairs = Counter(
        (a, b) for a, b in zip(by_folder, noted, strict=True) if a and _is_given(b) and not isinstance(b, BadLabel)
    )
    agree = len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})
    if not agree and 2 * pairs.total() > len(entries):
        other = "--label-column NAME" if origin == JSON else "--labels-from TABLE"
        raise TcmError(
            f"the folders and {origin} give different classes; pass `tcm prepare` --labels-from folders, or {other}"
        )


def class_names(entries: Sequence[Entry], listing: Listing) -> tuple[str, ...]:
    """What the files of these entries call their class numbers."""
    starts = {
        (entry.source, entry.name.partition("#")[0] if "#" in entry.name else entry.archive + "/") for entry in entries
    }
    found: dict[tuple[str, ...], str] = {}
    for (source, start), names in listing.class_names.items():
        if (source, start) in starts or any(s == source and name.startswith(start) for s, name in starts):
            found.setdefault(tuple(map(composed, names)), start or "a source")
    if len(found) > 1:
        raise TcmError(
            f"{list(found.values())[1]}: numbers its classes differently from an earlier file; prepare the two apart"
        )
    return next(iter(found), ())


def numbering(
    values: Collection[Label], origin: str, names: tuple[str, ...]
) -> tuple[tuple[str, ...], dict[Label, int]]:
    """The class names, and the number of each distinct label. Stated numbers are kept; anything else is sorted."""
    for fault in sorted(value.reason for value in values if isinstance(value, BadLabel)):
        raise TcmError(f"{fault}; correct it, or {NO_LABELS}")
    numbers: dict[Label, int] = dict.fromkeys(values, -1)
    distinct = [value for value in values if _is_given(value)]
    whole = [value for value in distinct if isinstance(value, int)]
    are_whole = bool(whole) and len(whole) == len(distinct)
    if are_whole and origin == STATED:
        if max(whole) >= (len(names) or MAX_CLASSES):
            raise TcmError(f"class number {max(whole)} is past the {len(names) or MAX_CLASSES} classes; {NO_LABELS}")
        return names or tuple(map(str, range(max(whole) + 1))), numbers | {value: value for value in whole}
    names = tuple(map(str, sorted(whole))) if are_whole else tuple(sorted({composed(str(value)) for value in distinct}))
    if len(names) < 2:
        return (), numbers
    if len(names) > MAX_CLASSES:
        raise TcmError(f"{len(names):,} classes are past the limit of {MAX_CLASSES:,}; {NO_LABELS}")
    places = {name: number for number, name in enumerate(names)}
    return names, numbers | {value: places[composed(str(value))] for value in distinct}


def unlabelled(count: int, total: int, example: str) -> TcmError:
    """The error for images that have no class among others that do."""
    return TcmError(
        f"{count:,} of {total:,} images have no class while the others do (such as {example}); "
        f"give them one, leave them out with `tcm prepare --exclude`, or {NO_LABELS}"
    )
