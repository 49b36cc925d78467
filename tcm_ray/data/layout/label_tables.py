"""Labels and splits from the tables that lie beside the images, or from the one that was asked for."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from tcm_ray.data import formats, words
from tcm_ray.data.layout import splits, table_text
from tcm_ray.data.layout.table_text import Table
from tcm_ray.data.listing import BadLabel, Choices, Entry, Label, Listing, Name, as_label, composed, read_limited
from tcm_ray.errors import TcmError
from tcm_ray.io import storage

FOLDERS = "folders"
_SPLIT_KEYS = ("split", "subset", "set", "partition", "phase", "usage", "datasplit", "dataset")
_CAPTION_WORDS = {"text", "caption", "captions", "prompt", "description", "url"}
_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})([.,]0*)?")  # spreadsheets drop leading zeros, and add decimals
_NUMBER = re.compile(r"-?\d{1,15}|-?\d{1,15}[.,]\d*([eE][-+]?\d\d?)?")


@dataclass
class TableContent:
    """What the tables say of each image, by its name."""

    name: str = ""
    labels: dict[Name, Label] = field(default_factory=dict)
    splits: dict[Name, str] = field(default_factory=dict)
    doubt: str | None = None  # an error, unless the classes come from elsewhere


class _Images:
    """Finds the image that a cell names: with or without its folders and its suffix."""

    def __init__(self, entries: list[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        self._by_folder_and_stem: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry in entries:
            parts = self._parts(re.sub(r"#\d{8}$", "", entry.name))
            self._by_stem[parts[-1]].append(entry)
            self._by_folder_and_stem[tuple(parts[-2:])].append(entry)

    @staticmethod
    def _parts(name: str) -> list[str]:
        *folders, stem = composed(formats.IMAGE_SUFFIX.sub("", name)).replace("\\", "/").lower().split("/")
        number = _WHOLE_NUMBER.fullmatch(stem)
        return [*folders, str(int(number[1])) if number else stem]

    def has(self, cell: str) -> bool:
        return self._parts(cell)[-1] in self._by_stem

    def find(self, cell: str, table: Name) -> list[Entry]:
        """The pages of the one file that fits best, or those of several that fit alike."""
        parts = self._parts(cell)
        found = (parts[1:] and self._by_folder_and_stem.get(tuple(parts[-2:]))) or self._by_stem.get(parts[-1], [])
        if len(found) < 2:
            return found
        folder = table[1].rpartition("/")[0]
        split = words.split_of(table[1].rpartition("/")[2].rpartition(".")[0])

        def merit(entry: Entry) -> tuple[Any, ...]:
            ours = self._parts(re.sub(r"#\d{8}$", "", entry.name))
            shared = [a == b for a, b in zip(reversed(ours), reversed(parts), strict=False)]
            is_below = entry.source == table[0] and entry.name.startswith(f"{folder}/" if folder else "")
            in_split = bool(split) and any(words.split_of(part.name) == split for part in entry.path)
            is_exact = entry.name.endswith(cell.replace("\\", "/").rpartition("/")[2])
            return [*shared, False].index(False), is_below, in_split, is_exact

        merits = list(map(merit, found))
        best = max(merits, default=None)
        return [entry for entry, own in zip(found, merits, strict=True) if own == best]


def read(entries: list[Entry], listing: Listing, choices: Choices, split_by_path: bool) -> TableContent:
    """Reads every table that names some of these images."""
    asked = choices.labels_from if choices.labels_from != FOLDERS else None
    tables = listing.tables
    if asked:
        with storage.open_read(asked) as file:
            tables = {(-1, storage.name(asked)): read_limited(file, asked)}
    elif split_by_path and choices.split != splits.ALL:  # other splits' files may have the same names
        wanted = (words.split_of(choices.split or "train") or (choices.split,))[0]
        tables = {name: content for name, content in tables.items() if _split(name[1]) in (None, wanted)}
    content = TableContent()
    images = _Images(entries if tables else [])
    for name, text in tables.items():
        try:
            table = table_text.parse(name[1], text, images.has, choices.image_column)
        except TcmError as error:
            content.doubt = f"{error}; correct it, or pass `tcm prepare` --exclude {name[1]}"
            continue
        if table:
            _note(table, name, images, content, listing, choices)
        else:
            listing.notes.add(f"{name[1]} is not used: it names none of these images")
    if asked and not content.labels:
        raise TcmError(content.doubt or f"{asked}: no column names these images; choose one with --image-column")
    if split_by_path:
        content.splits.clear()
    return content


def _split(name: str) -> str | None:
    """Of a table, by its own name or its folder's."""
    parts = reversed(name.rpartition(".")[0].split("/")[-2:])
    return next((found[0] for part in parts if (found := words.split_of(part))), None)


def _note(table: Table, name: Name, images: _Images, content: TableContent, listing: Listing, choices: Choices) -> None:
    label_column = _label_column(table, name[1], content, listing, choices)
    split_column = _split_column(table)
    own_split = _split(name[1].rpartition("/")[2])
    absent = 0
    for row in table.rows:
        cell = str(row[table.image_column])
        found = images.find(cell, name)
        absent += not found
        for entry in found:
            image = (entry.source, entry.name)
            split = own_split if split_column is None else splits.canonical(str(row[split_column]))
            if split and own_split != "prediction":
                content.splits[image] = split
            if label_column is None or own_split == "prediction":  # a sample submission holds made-up labels
                continue
            label = _label(row[label_column], name[1])
            known = content.labels.setdefault(image, label)
            if known != label:
                fault = f"{name[1]}: gives {entry.name} the class {label}, but it already has {known}"
                content.labels[image] = known if isinstance(known, BadLabel) else BadLabel(fault)
            content.name = content.name or name[1]
    if absent and label_column is not None:
        listing.notes.add(f"{absent:,} rows of {name[1]} name no image that is used")


def _label(cell: Any, table: str) -> Label:
    if isinstance(cell, str) and _NUMBER.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return int(number)
    return as_label(cell, table)


def _split_column(table: Table) -> int | None:
    for column, name in enumerate(table.columns):
        if words.key(name) in _SPLIT_KEYS and any(words.split_of(str(row[column])) for row in table.rows):
            return column
    return None


def _label_column(table: Table, name: str, content: TableContent, listing: Listing, choices: Choices) -> int | None:
    taken = (table.image_column, _split_column(table))
    others = [column for index, column in enumerate(table.columns) if column and index not in taken]
    found = words.find_key(others, choices.label_column, words.LABEL_KEYS)
    if found is None and not choices.label_column:
        others = [column for column in others if _CAPTION_WORDS.isdisjoint(words.words(column))]
        is_meant = choices.labels_from not in (None, FOLDERS) or re.search("label|class|train|truth", name.lower())
        if is_meant and len(others) == 1:
            found = others[0]
        elif is_meant and others:
            content.doubt = (
                f"{name}: which of {', '.join(others[:8])} is the class? Pass `tcm prepare` --label-column NAME, "
                "or --no-labels"
            )
        elif others:
            listing.notes.add(f"{name} has no usual label column; --label-column takes {', '.join(others[:8])}")
    elif found is None and others:
        content.doubt = f"{name}: has no column {choices.label_column}, only {', '.join(others[:8])}"
    return None if found is None else table.columns.index(found)
