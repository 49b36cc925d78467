"""Files that hold many images as arrays or rows: CIFAR-10, idx, .npz and parquet."""

import codecs
import io
import json
import math
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tcm_ray.data.pixels import MAX_PIXELS
from tcm_ray.data.scan_report import Entry, Found, ScanReport
from tcm_ray.errors import TcmError

MAX_FILE_BYTES = 512 << 20
CIFAR_BATCH = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")
CIFAR_NAMES = ("batches.meta", "batches.meta.txt")
IDX_IMAGES, IDX_LABELS = b"\0\0\x08\x03", b"\0\0\x08\x01"


def read_limited(file: IO[bytes], name: str) -> bytes:
    pieces, total = [], 0
    while piece := file.read(4 << 20):
        pieces.append(piece)
        total += len(piece)
        if total > MAX_FILE_BYTES:
            raise TcmError(f"{name}: past the limit of {MAX_FILE_BYTES >> 20} MB for one file")
    return b"".join(pieces)


def _row(entry: Entry, index: int, label: int | None) -> Entry:
    return entry._replace(name=f"{entry.name}#{index:08d}", folders=(), label=label)


def _rows(file: IO[bytes], name: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    length = math.prod(shape[1:])
    if not 0 < length <= MAX_PIXELS:
        raise TcmError(f"{name}: images of shape {shape[1:]} are empty or past the pixel limit")
    for index in range(shape[0]):
        content = file.read(length)
        if len(content) < length:
            raise TcmError(f"{name}: cut short after {index:,} of {shape[0]:,} images")
        yield np.frombuffer(content, np.uint8).reshape(shape[1:])


class _Pickled:
    """Stands in for NumPy's array and type, and keeps what the pickle says of them."""

    def __init__(self, *arguments: Any) -> None:
        self.parts = arguments

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts += state

    def content(self) -> bytes | bytearray:
        return max((part for part in self.parts if isinstance(part, bytes | bytearray)), key=len)


class _CifarUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Pickled
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, encoding: codecs.latin_1_encode(text)[0]
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and code in a file is never run")


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(content: bytes) -> dict[str, Any]:
    return {_text(key): value for key, value in _CifarUnpickler(io.BytesIO(content), encoding="bytes").load().items()}


def cifar(file: IO[bytes], entry: Entry, report: ScanReport) -> Iterator[Found]:
    content = read_limited(file, entry.name)
    if entry.name.endswith(".txt"):
        report.name_classes(content.decode("utf-8-sig").split(), entry.name)
        return
    if entry.name.endswith(".meta"):
        report.name_classes(map(_text, _unpickle(content)["label_names"]), entry.name)
        return
    if entry.name.endswith(".bin"):
        if len(content) % 3073:
            raise TcmError(f"{entry.name}: cut short; CIFAR-10 records have 3,073 bytes")
        records: np.ndarray = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        planes, labels = records[:, 1:], records[:, 0].tolist()
    else:
        batch = _unpickle(content)
        planes, labels = np.frombuffer(batch["data"].content(), np.uint8), batch["labels"]
    entry = entry._replace(split="held-out" if "test_batch" in entry.name.rpartition("/")[2] else "train")
    for index, (image, label) in enumerate(zip(planes.reshape(-1, 3, 32, 32), labels, strict=True)):
        yield _row(entry, index, int(label)), image.transpose(1, 2, 0)


def idx(file: IO[bytes], entry: Entry, report: ScanReport, size: int) -> Iterator[Found]:
    pair = report.idx_pair(entry.source, entry.name)
    if file.read(4) == IDX_LABELS:
        report.idx_labels[pair] = np.frombuffer(read_limited(file, entry.name), np.uint8, offset=4)
        return
    shape = struct.unpack(">III", file.read(12))
    if pair in report.idx_counts:  # torchvision keeps each file both packed and unpacked
        report.ignored.append(entry.name)
        return
    report.idx_counts[pair] = shape[0]
    margin = size - 28 if shape[1:] == (28, 28) and 28 < size <= 32 else 0
    for index, image in enumerate(_rows(file, entry.name, shape)):
        padded = np.zeros(np.add(image.shape, margin), np.uint8)
        padded[margin // 2 :, margin // 2 :][: shape[1], : shape[2]] = image
        yield _row(entry, index, None), padded


def npz(archive: zipfile.ZipFile, entry: Entry) -> Iterator[Found]:
    labels = None
    if "arr_1.npy" in archive.namelist():
        with archive.open("arr_1.npy") as file:
            labels = np.load(io.BytesIO(read_limited(file, entry.name)), allow_pickle=False)
    with archive.open("arr_0.npy") as file:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = header(file)
        if dtype != np.uint8 or column_major or len(shape) < 3 or shape[3:] not in ((), (1,), (3,), (4,)):
            raise TcmError(f"{entry.name}: arr_0 must be uint8 (N, H, W, C) in C order, not {dtype} {shape}")
        if labels is not None and (labels.shape != shape[:1] or labels.dtype.kind not in "iu"):
            raise TcmError(f"{entry.name}: arr_1 must hold one whole number for each of the {shape[0]} images")
        for index, image in enumerate(_rows(file, entry.name, shape[:3] if shape[3:] == (1,) else shape)):
            yield _row(entry, index, -1 if labels is None else int(labels[index])), image


def parquet(file: IO[bytes], entry: Entry, report: ScanReport) -> Iterator[Found]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
    schema = table.schema_arrow
    images = [f.name for f in schema if pa.types.is_struct(f.type) and f.type.get_field_index("bytes") >= 0]
    if not images:
        report.ignored.append(entry.name)
        return
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    named = [name for name, kind in features.items() if isinstance(kind, dict) and kind.get("_type") == "ClassLabel"]
    label = next((name for name in ("label", "labels", *named) if name in schema.names), None)
    if label in named:
        report.name_classes(features[label]["names"], entry.name)
    batches = table.iter_batches(64, columns=[images[0], label] if label else images[:1], use_threads=False)
    for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        value, image = row.get(label), row[images[0]] or {}
        found = _row(entry, index, None if isinstance(value, str) else -1 if value is None else int(value))
        found = found._replace(name=f"{found.name}/{image['path']}" if image.get("path") else found.name)
        yield found._replace(folders=(value,) if isinstance(value, str) else ()), image.get("bytes") or b""
