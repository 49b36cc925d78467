"""The rows of a CSV or JSONL file, however a program or a spreadsheet saved it."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tcm_ray.data import words
from tcm_ray.errors import TcmError

IMAGE_KEYS = (
    *("filename", "file", "filepath", "path", "imagepath", "imagename", "imagefile", "image", "imageid"),
    *("img", "imgname", "imgpath", "imgid", "fname", "name", "key", "id"),
)
_DELIMITERS = ",;\t| "
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what spreadsheets write
_SAMPLE_ROWS = 2000


class Table(NamedTuple):
    """Rows of equal length. Columns without a header are called 1, 2, and so on."""

    columns: list[str]
    rows: list[list[Any]]
    image_column: int


def parse(name: str, content: bytes, names_image: Callable[[str], bool], image_column: str | None) -> Table | None:
    """None if no column names images."""
    import charset_normalizer  # most collections have no table

    decoded = charset_normalizer.from_bytes(content, threshold=1, cp_isolation=_ENCODINGS).best()
    text = str(decoded or "").removeprefix("\ufeff")
    try:
        if name.lower().endswith((".jsonl", ".ndjson")):
            rows = _json_rows(text)
        else:
            rows = _csv_rows(text, max(_DELIMITERS, key=lambda mark: _fit(text, mark, names_image)), None)
    except (csv.Error, ValueError, RecursionError) as error:
        raise TcmError(f"{name}: cannot be read as a table ({error})") from error
    return _table(rows, names_image, image_column)


def _json_rows(text: str) -> list[list[Any]]:
    objects = [
        row for line in io.StringIO(text, newline=None) if line.strip() and isinstance(row := json.loads(line), dict)
    ]
    keys = list(dict.fromkeys(key for row in objects for key in row))
    return [keys, *([row.get(key) for key in keys] for row in objects)]


def _csv_rows(text: str, delimiter: str, limit: int | None) -> list[list[Any]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in row] for row in reader)
    return list(itertools.islice(filter(any, rows), limit))


def _fit(text: str, delimiter: str, names_image: Callable[[str], bool]) -> tuple[int, int]:
    """How many rows a delimiter splits into an image's name and something else, and how many it splits at all."""
    try:
        rows = [row for row in _csv_rows(text[: 4 << 20], delimiter, _SAMPLE_ROWS) if len(row) > 1]
    except csv.Error:
        return 0, 0
    return sum(any(map(names_image, row)) for row in rows), 0 if delimiter == " " else len(rows)


def _table(rows: list[list[Any]], names_image: Callable[[str], bool], wanted: str | None) -> Table | None:
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows]
    sample = rows[:: len(rows) // _SAMPLE_ROWS + 1] + rows[:20]
    named = [{str(row[column]) for row in sample if names_image(str(row[column]))} for column in range(width)]
    if not any(named):
        return None
    first = next(index for index, row in enumerate(rows) if any(names_image(str(cell)) for cell in row))
    header = _header(rows[: min(first, 20)], wanted)
    columns = [str(column + 1) for column in range(width)]
    if header is not None:
        columns = list(map(str, rows[header]))
        rows = rows[header + 1 :]
    if found := words.find_key(columns, wanted, ()) if wanted else None:
        return Table(columns, rows, columns.index(found))

    def merit(column: int) -> tuple[bool, bool, bool, int]:
        """Row numbers and labels can match names such as 0.png too."""
        key = words.key(columns[column])
        is_text = any(not re.fullmatch(r"[\d.,]+", name) for name in named[column])
        return bool(named[column]) and key not in words.LABEL_KEYS, is_text, key in IMAGE_KEYS, len(named[column])

    best = max(range(width), key=merit)
    is_candidate, is_text, is_usual, _ = merit(best)
    return Table(columns, rows, best) if is_candidate and (is_text or is_usual) else None


def _header(rows: list[list[Any]], wanted: str | None) -> int | None:
    """Among the rows above the first image's, which may hold titles too."""
    usual = {*IMAGE_KEYS, *words.LABEL_KEYS, words.key(wanted or "file")}

    def merit(index: int) -> tuple[int, int]:
        cells = [str(cell) for cell in rows[index] if cell != ""]
        return sum(words.key(cell) in usual for cell in cells) * (len(cells) > 1), len(cells)

    best = max(range(len(rows)), key=merit, default=None)
    return best if best is not None and merit(best)[1] > 1 else None
