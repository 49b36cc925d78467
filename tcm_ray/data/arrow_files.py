"""Images in parquet and Arrow tables, as Hugging Face `datasets` writes them. pyarrow is slow to import."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from tcm_ray.data import words
from tcm_ray.data.listing import Choices, Entry, Found, Listing, as_label
from tcm_ray.errors import TcmError

PARQUET_START = b"PAR1"
ARROW_FILE_START = b"ARROW1"
ARROW_STREAM_START = b"\xff\xff\xff\xff"


def parquet(file: IO[bytes], entry: Entry, listing: Listing, choices: Choices, read: bool) -> Iterator[Found]:
    """The rows of a parquet file. Unless `read`, the images' bytes are not fetched."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)

    def batches(image: str, label: str | None) -> Iterable[Any]:
        has_path = table.schema_arrow.field(image).type.get_field_index("path") >= 0
        column = f"{image}.path" if has_path and not read else image
        return table.iter_batches(64, columns=[column, label] if label else [column], use_threads=False)

    return _rows(table.schema_arrow, batches, entry, listing, choices)


def arrow(file: IO[bytes], entry: Entry, listing: Listing, choices: Choices, is_stream: bool) -> Iterator[Found]:
    """The rows of an Arrow stream, or of an Arrow file, which has to be seekable."""
    from pyarrow import ipc

    reader = ipc.open_stream(file) if is_stream else ipc.open_file(file)

    def batches(image: str, label: str | None) -> Iterable[Any]:
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            yield batch.select([image, label] if label else [image])

    return _rows(reader.schema, batches, entry, listing, choices)


def class_names(features: Any) -> dict[str, tuple[str, ...]]:
    """The class names of each column that has them, from a data set's `features`."""
    kinds = features.items() if isinstance(features, dict) else ()
    labelled = {name: kind for name, kind in kinds if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"}
    return {name: tuple(map(str, kind.get("names") or ())) for name, kind in labelled.items()}


def label_column(columns: list[str], named: Iterable[str], choices: Choices) -> str | None:
    """The column that was asked for, or `label`, or the first with class names."""
    usual = ("label", "labels", *map(words.key, named), *words.PLAIN_LABEL_KEYS)
    return words.find_key(columns, choices.label_column, usual)


def _rows(
    schema: Any, batches: Callable[[str, str | None], Iterable[Any]], entry: Entry, listing: Listing, choices: Choices
) -> Iterator[Found]:
    import pyarrow as pa

    pictures = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    if not pictures:
        listing.ignored.append(entry.name)
        return
    image = words.find_key(pictures, choices.image_column, ()) if choices.image_column else words.image_column(pictures)
    if image is None:
        raise TcmError(f"{entry.name}: has images in {', '.join(pictures)}; name one of these with --image-column")
    named = class_names(json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features"))
    label = label_column([name for name in schema.names if name not in pictures], named, choices)
    listing.columns.update(filter(None, (image, label)))
    listing.notes.update(f"the column {name} is left out (--image-column)" for name in pictures if name != image)
    if label and named.get(label):
        listing.class_names[entry.source, entry.name] = named[label]
    for index, row in enumerate(row for batch in batches(image, label) for row in batch.to_pylist()):
        cell = row[image] or {}
        found = entry.row(index, as_label(row.get(label), entry.name))
        if cell.get("path"):
            found = found._replace(name=f"{found.name}/{cell['path']}")
        yield found, cell.get("bytes") or b""
