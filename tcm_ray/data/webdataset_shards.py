"""Recognises others' WebDataset shards that can be trained on where they lie."""

import dataclasses
from typing import NamedTuple

from tcm_ray.data import formats, layout, scan, sources
from tcm_ray.data.layout import splits
from tcm_ray.data.layout.label_tables import FOLDERS
from tcm_ray.data.listing import Choices, File
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.runtime.parallel import Pool

_SIDE_SUFFIXES = (".json", ".txt", ".md", ".yaml", ".yml", ".log", ".idx", ".index", ".py", ".sh")


class ShardSet(NamedTuple):
    """The shards of the training split, and what to say about the others."""

    files: list[File]
    notes: tuple[str, ...]


def recognise(files: list[File], choices: Choices, pool: Pool) -> ShardSet | None:
    """None unless the files are plain tars of images with their labels inside, judging by the first and the last."""
    tars = [file for file in files if file.name.lower().endswith(".tar")]
    stems = {file.location.rpartition(".")[0] for file in tars}
    others = (file for file in files if not file.name.lower().endswith(".tar"))
    if not tars or not all(_is_side_file(file, stems) for file in others):
        return None
    shards = [scan.outermost(file).within(formats.unpacked_name(storage.name(file.name))) for file in tars]
    split = splits.by_path(shards, None)
    reasons: list[str | None] = split.reasons if split else [None] * len(tars)
    chosen = [file for file, reason in zip(tars, reasons, strict=True) if reason is None]
    listing = sources.list_files(list(dict.fromkeys([chosen[0], chosen[-1]])), choices, pool)
    sample = layout.decide(listing, choices)
    is_plain = all(e.offset is not None and e.archive == e.file.name and not e.page for e in sample.entries)
    if not sample.entries or not is_plain or sample.held_out or listing.tables or listing.listed_folders:
        return None
    if _has_class_folders(sample):
        return None
    left_out = sorted({reason for reason in reasons if reason})
    return ShardSet(chosen, tuple(f"left out {reasons.count(reason):,} shards: {reason}" for reason in left_out))


def _is_side_file(file: File, stems: set[str]) -> bool:
    """Such as the statistics and the parquet file that img2dataset writes for each shard."""
    base = storage.name(file.name).lower()
    is_twin = base.endswith((".parquet", ".npy")) and file.location.rpartition(".")[0] in stems
    return (
        is_twin
        or base in ("license", "readme", "_success")
        or (base.endswith(_SIDE_SUFFIXES) and base != "dataset.json")
    )


def _has_class_folders(sample: layout.Layout) -> bool:
    try:
        return dataclasses.replace(sample, choices=Choices()).classes().origin == FOLDERS
    except TcmError:  # bad labels: indexing names them, if they are wanted
        return False
