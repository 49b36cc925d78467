"""Lists a source and decides its layout, looking at no more than a few of its images."""

import numpy as np

from tcm_ray.data import decoding, formats, layout, named, sources, summary
from tcm_ray.data.decoding import Pictures
from tcm_ray.data.layout import Layout, labels
from tcm_ray.data.layout.labels import Classes
from tcm_ray.data.listing import Choices, Entry, File
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.summary import Survey
from tcm_ray.errors import TcmError
from tcm_ray.runtime.parallel import Pool

_FEW = 32
_GLANCE = Recipe(8)


def understand(typed: list[str], files: list[File], choices: Choices, pool: Pool) -> tuple[Layout, Classes]:
    """The layout and its classes, or the reason why the source cannot be used."""
    listing = sources.list_files(files, choices, pool)
    if names := named.class_names(typed):
        listing.class_names[0, ""] = names
    found = layout.decide(listing, choices)
    if not found.entries:
        raise _nothing_found(", ".join(typed[:3]), found)
    classes = found.classes()
    if 0 < len(classes.missing()) <= _FEW:  # a damaged stray file is no reason to refuse
        found.drop_unreadable(_look_at([found.entries[row] for row in classes.missing()], choices)[1])
        classes = found.classes()
    check_labelled(found, classes)
    return found, classes


def check_labelled(found: Layout, classes: Classes) -> None:
    """Refuses images without a class among others that have one."""
    if len(missing := classes.missing()):
        raise labels.unlabelled(len(missing), len(found.entries), found.entries[missing[0]].name)


def _nothing_found(source: str, found: Layout) -> TcmError:
    listing = found.listing
    if listing.unreadable:
        return decoding.unusable(source, listing.unreadable, len(listing.unreadable), len(listing.unreadable))
    for reason, names in found.left_out.items():
        return TcmError(f"{source}: no images are left; {len(names):,} were left out: {reason}")
    for name, advice in sorted(listing.unsupported.items(), key=lambda item: "workbook" in item[1]):
        return TcmError(f"{source}: no images found; {name} is {advice}")
    return TcmError(f"{source}: no images found")


def _look_at(entries: list[Entry], choices: Choices) -> tuple[list[Pictures], dict[Entry, str]]:
    """With the faults of those that are unreadable."""
    seen = []
    faults: dict[Entry, str] = {}
    for rows, group in decoding.tasks(decoding.items(entries, choices, 0), _GLANCE.size, shares_disk=True):
        seen.append(decoding.decode(group, _GLANCE))
        faults.update((entries[row], fault) for row, fault in zip(rows, seen[-1].faults, strict=True) if fault)
    return seen, faults


def likely_channels(source: str, found: Layout) -> int:
    """From a few images. Refuses a source in which none of them can be read."""
    spread = found.entries[:: len(found.entries) // _FEW + 1]
    direct = [entry for entry in spread if entry.offset is not None]
    first = [entry for entry in found.entries if entry.file == found.entries[0].file] if not direct else []
    few = direct or sorted(first, key=lambda entry: entry.place)[:_FEW]
    seen, faults = _look_at(few, found.choices)
    if len(faults) == len(few) or formats.LFS_POINTER in faults.values():
        named_faults = {entry.name: fault for entry, fault in faults.items()}
        raise decoding.unusable(f"{source}, of the first that were tried", named_faults, len(faults), len(few))
    return 3 if any(pictures.coloured for pictures in seen) else 1


def summarise(found: Layout, classes: Classes, channels: int | None) -> Survey:
    """The layout as people read it."""
    counts = tuple(np.bincount(classes.labels, minlength=len(classes.names)).tolist()) if classes.names else ()
    notes = summary.notes(found.listing)
    return Survey(len(found.entries), channels, classes.names, counts, classes.origin, dict(found.left_out), notes)
