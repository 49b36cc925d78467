"""Notes the labels in the small files beside images: .cls, a sample's JSON, dataset.json and dataset_info.json."""

import contextlib
import json
import re
from typing import IO, Any

from tcm_ray.data import arrow_files, words
from tcm_ray.data.listing import (
    MAX_FILE_BYTES,
    BadLabel,
    Choices,
    Entry,
    Listing,
    as_label,
    composed,
    read_limited,
)
from tcm_ray.errors import TcmError
from tcm_ray.io.documents import parse_json

SUFFIXES = (".cls", ".json")
_MAX_SAMPLE_JSON_BYTES = 4 << 20


def note(file: IO[bytes], entry: Entry, listing: Listing, choices: Choices) -> None:
    """Reads one file into the listing. A fault in it is kept for when its labels are wanted."""
    base = entry.name.rpartition("/")[2]
    folder = entry.name.removesuffix(base)
    name = (entry.source, composed(entry.name.rpartition(".")[0]))
    if base.endswith(".cls"):
        text = file.read(64).decode("utf-8-sig", "replace").strip()
        is_number = re.fullmatch(r"-1|\d+", text)
        fault = f"{entry.name}: expected a class number, not {text!r}"
        listing.class_numbers[name] = int(text) if is_number else BadLabel(fault)
    elif base == "dataset.json":
        try:
            _note_pairs(file, entry, folder, listing)
        except TcmError as error:
            listing.listed_folders[entry.source, folder] = BadLabel(str(error))
    elif base == "dataset_info.json":
        named = arrow_files.class_names(_object(file).get("features"))
        if (column := arrow_files.label_column(list(named), named, choices)) and named[column]:
            listing.class_names[entry.source, folder] = named[column]
    elif key := words.find_key(list(content := _object(file)), choices.label_column, words.PLAIN_LABEL_KEYS):
        listing.json_labels[name] = as_label(content[key], entry.name)


def _object(file: IO[bytes]) -> dict[str, Any]:
    """Empty for anything but a JSON object: such files mostly hold captions, which need not be sound."""
    with contextlib.suppress(ValueError, RecursionError):
        content = json.loads(file.read(_MAX_SAMPLE_JSON_BYTES))
        if isinstance(content, dict):
            return content
    return {}


def _note_pairs(file: IO[bytes], entry: Entry, folder: str, listing: Listing) -> None:
    content = parse_json(read_limited(file, entry.name), entry.name, MAX_FILE_BYTES)
    if not isinstance(content, dict) or "labels" not in content:
        listing.ignored.append(entry.name)
        return
    listing.listed_folders[entry.source, folder] = None
    listed = content["labels"] or []
    for pair in listed.items() if isinstance(listed, dict) else listed if isinstance(listed, list) else [listed]:
        match pair:
            case (str(name), int() | float() | str() as label) if re.fullmatch(r"\d+(\.0)?", str(label)):
                path = folder + name.replace("\\", "/").removeprefix("./")
                listing.class_numbers[entry.source, composed(path)] = int(float(label))
            case _:
                raise TcmError(f"{entry.name}: labels must be [name, class number] pairs, not {str(pair)[:80]}")
