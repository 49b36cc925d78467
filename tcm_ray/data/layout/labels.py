"""Decides, once everything has been seen, which images are training data and what their classes are."""

import itertools
import re
from collections import defaultdict

import numpy as np

from tcm_ray.data.scan import archive_class, split_of
from tcm_ray.data.scan_report import MAX_CLASSES, Entry, ScanReport, composed
from tcm_ray.errors import TcmError

_NUMBERED_STORE = re.compile(r"(^|/)\d{5}/(img\d{8}|\d{9})\.\w+$")  # how StyleGAN's tool and img2dataset file images


def _wrappers(entries: dict[int, Entry]) -> dict[int, tuple[str, ...]]:
    """For each source, the folders that surround all of its images."""
    folders = defaultdict(set)
    for entry in entries.values():
        folders[entry.source].add(entry.folders)
    levels = {source: zip(*paths, strict=False) for source, paths in folders.items()}
    shared = {source: itertools.takewhile(lambda names: len(set(names)) == 1, by) for source, by in levels.items()}
    return {source: tuple(names[0] for names in wrappers) for source, wrappers in shared.items()}


def _top_folders(entries: dict[int, Entry]) -> dict[int, str | None]:
    depths = {source: len(wrapper) for source, wrapper in _wrappers(entries).items()}
    return {row: next(iter(entry.folders[depths[entry.source] :]), None) for row, entry in entries.items()}


def training_entries(found: list[Entry]) -> dict[int, Entry]:
    """Leaves out test and validation splits, where a training split stands beside them. Keys are places in `found`."""
    entries = dict(enumerate(found))
    tops = _top_folders(entries)
    splits = {row: entry.split or split_of(tops[row] or "") for row, entry in entries.items()}
    if None in splits.values() or "train" not in splits.values():  # `train` may be a class, beside `car`
        splits = {row: entry.split for row, entry in entries.items()}
    if "train" not in splits.values():
        return entries
    return {row: entry for row, entry in entries.items() if splits[row] != "held-out"}


def _stated_label(entry: Entry, report: ScanReport) -> int | None:
    if entry.label is not None:
        return entry.label
    for name in map(composed, (entry.name, entry.name.rpartition(".")[0])):
        if (entry.source, name) in report.labels:
            return report.labels[entry.source, name]
    file, _, index = entry.name.rpartition("#")
    if report.idx_counts and (pair := report.idx_pair(entry.source, file)) in report.idx_counts:
        labels = report.idx_labels.get(pair)
        if labels is not None and len(labels) != report.idx_counts[pair]:
            raise TcmError(f"{file}: has {report.idx_counts[pair]:,} images but {len(labels):,} labels")
        return -1 if labels is None else int(labels[int(index)])
    listed = any(entry.source == source and entry.name.startswith(folder) for source, folder in report.listed_folders)
    return -1 if listed or _NUMBERED_STORE.search(entry.name) else None


def _folder_classes(entries: dict[int, Entry], report: ScanReport) -> dict[int, str | None]:
    """The top folder. A source with no folders is itself a class, if there are other sources."""
    tops, wrappers = _top_folders(entries), _wrappers(entries)
    with_folders = {entries[row].source for row, top in tops.items() if top}
    whole: dict[int, str | None] = {}
    for entry in entries.values():
        source, name = entry.source, report.source_names[entry.source]
        if source not in whole and source not in with_folders and entry.name != name:
            packed = entry.name.startswith(name + "/")
            whole[source] = wrappers[source][-1] if wrappers[source] else archive_class(name) if packed else name
    return {row: tops[row] or whole.get(entry.source) for row, entry in entries.items()}


def classes(entries: dict[int, Entry], report: ScanReport) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each entry's label, −1 throughout if there are none, and the class names."""
    stated = {row: _stated_label(entry, report) for row, entry in entries.items()}
    numbered = any(label is not None and label >= 0 for label in stated.values())
    if not numbered and any(label >= 0 for label in report.labels.values()):
        raise TcmError(f"labels are given for {next(iter(report.labels))[1]} and others, but match no image's name")
    if numbered:
        labels = [-1 if label is None else label for label in stated.values()]
        if max(labels) >= (len(report.class_names) or MAX_CLASSES):
            raise TcmError(f"class number {max(labels)} is past the {len(report.class_names) or MAX_CLASSES} classes")
        names = tuple(map(composed, report.class_names)) or tuple(map(str, range(max(labels) + 1)))
    else:
        folders = _folder_classes(entries, report)
        cleaned = {folder: composed(folder) for row, folder in folders.items() if folder and stated[row] is None}
        names = tuple(sorted(set(cleaned.values())))
        if len(names) < 2:
            return np.full(len(entries), -1), ()
        if len(names) > MAX_CLASSES:
            raise TcmError(f"{len(names):,} folders are past the limit of {MAX_CLASSES:,} classes; pass --no-labels")
        numbers = {name: number for number, name in enumerate(names)}
        labels = [numbers[cleaned[folder]] if folder in cleaned else -1 for folder in folders.values()]
    missing = [entry.name for entry, label in zip(entries.values(), labels, strict=True) if label < 0]
    if missing:
        raise TcmError(
            f"{len(missing):,} of {len(labels):,} images have no class while the others do (such as {missing[0]}); "
            "give them one, or drop all classes with --no-labels (--no-conditional when training)"
        )
    return np.array(labels), names
