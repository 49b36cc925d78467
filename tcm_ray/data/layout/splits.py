"""Which images belong to the wanted split.

A name stands for a split only beside a name of another split, since `train` and `test_tube` are classes too.
"""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from tcm_ray.data.listing import Entry, Name, Part, shared_start
from tcm_ray.data.words import split_of, words
from tcm_ray.errors import TcmError

ALL = "all"  # every split together
NONE = "none"  # no name stands for a split
_TRAIN = "train"
Path = tuple[Part, ...]


class Split(NamedTuple):
    """Entries whose split folders can no longer be classes, and for each the reason to leave it out, or None."""

    entries: list[Entry]
    reasons: list[str | None]


def canonical(name: str) -> str:
    """`val` and `Validation` are one split."""
    found = split_of(name)
    return found[0] if found and not found[1] else name


def by_path(entries: list[Entry], wanted: str | None) -> Split | None:
    """None where the paths show no splits."""
    if wanted == NONE or not entries:
        return None
    paths = _paths(entries)
    counts = Counter(paths)
    levels = _split_levels(list(counts))
    marks = {path: _marks(path, levels) for path in counts}
    if not any(path[depth].name == wanted for path in counts for depth in marks[path]):
        named = {(depth, part) for path in counts for depth, part in enumerate(path) if part.name == wanted}
        levels |= named  # a folder of any name can be asked for
        marks = {path: _marks(path, levels) for path in counts}
    if not levels:
        return None
    verdicts = _verdicts(marks, counts, wanted)
    hidden = {path: {path[depth].name for depth in marks[path]} for path in counts}
    if wanted == ALL:  # with one split left, its folder surrounds everything, and so is no class
        entries = [_without(entry, hidden[path]) for entry, path in zip(entries, paths, strict=True)]
    return Split(entries, [verdicts[path] for path in paths])


def _paths(entries: list[Entry]) -> list[Path]:
    """From where they part. If every file is named for a split, as in train_0001.jpg, that is one more part."""
    distinct = list({entry.path for entry in entries})
    shared = len(shared_start(distinct))
    short = {path: path[shared:] for path in distinct}

    def file_split(entry: Entry) -> Part | None:
        found = split_of(re.sub(r"\d+", "0", entry.name.rpartition("/")[2].rpartition(".")[0]))
        return Part(found[0]) if found and "#" not in entry.name else None

    if all(map(file_split, entries)):
        return [(*short[entry.path], file_split(entry) or Part("")) for entry in entries]
    return [short[entry.path] for entry in entries]


def _split_levels(paths: list[Path]) -> set[tuple[int | None, Part]]:
    """The names that stand for splits, with their depth. Archives and arrays are compared wherever they lie."""
    siblings: dict[Path | None, set[Part]] = defaultdict(set)
    for path in paths:
        for depth, part in enumerate(path):
            siblings[path[:depth]].add(part)
            if part.packed:
                siblings[None].add(part)
    levels: set[tuple[int | None, Part]] = set()
    for parent, parts in siblings.items():
        said = {part: found for part in parts if (found := split_of(part.name))}
        splits_by_rest = defaultdict(set)
        for split, rest in said.values():
            splits_by_rest[rest].add(split)
        are_most = 2 * len(said) > len(parts) and len({split for split, _ in said.values()}) > 1
        paired = (part for part, (_, rest) in said.items() if are_most or len(splits_by_rest[rest]) > 1)
        levels.update((None if parent is None else len(parent), part) for part in paired)
    return levels


def _marks(path: Path, levels: set[tuple[int | None, Part]]) -> list[int]:
    return [depth for depth, part in enumerate(path) if (depth, part) in levels or (None, part) in levels]


def _verdicts(marks: dict[Path, list[int]], counts: Counter[Path], wanted: str | None) -> dict[Path, str | None]:
    if wanted == ALL:
        return dict.fromkeys(marks)
    names = {path: [path[depth].name for depth in depths] for path, depths in marks.items()}
    said = split_of(wanted or _TRAIN)
    is_exact = not said or bool(said[1]) or len(words(wanted or "")) > 1  # more than a split's usual name
    verdicts: dict[Path, str | None] = {}
    for path, found in names.items():
        kinds = [(split_of(name) or (name,))[0] for name in found]
        kind = next((kind for kind in kinds if kind != _TRAIN), _TRAIN)
        if found:
            is_wanted = wanted in found if is_exact else kind == canonical(wanted or _TRAIN)
            verdicts[path] = None if is_wanted else f"the {kind} split"
    chosen = [path for path, verdict in verdicts.items() if verdict is None]
    if not chosen:
        there = ", ".join(sorted({name for found in names.values() for name in found})[:6])
        raise TcmError(f"has no {wanted or _TRAIN} split, only {there}; choose with `tcm prepare --split NAME`, or all")
    parents = {path[:depth] for path, depths in marks.items() for depth in depths}
    for path in marks.keys() - verdicts.keys():
        verdicts[path] = _beside(path, parents, chosen, marks, counts, wanted)
    return verdicts


def _beside(
    path: Path,
    parents: set[Path],
    chosen: list[Path],
    marks: dict[Path, list[int]],
    counts: Counter[Path],
    wanted: str | None,
) -> str | None:
    """The verdict on images that are in no split."""
    depth = next((depth for depth in range(len(path) + 1) if path[:depth] in parents), None)
    if depth is None:  # such as a class that has no test images
        return None if canonical(wanted or _TRAIN) == _TRAIN else "in no split"
    name = path[depth].name if depth < len(path) else ""
    if name and not wanted:
        beside = [other for other in chosen if other[:depth] == path[:depth]]
        if path[depth].packed and all(other[depth].packed for other in beside):  # such as SVHN's `extra`
            return None
        has_classes = any(len(other) > depth + 1 for other in beside)
        if not has_classes or counts[path] > sum(counts[other] for other in beside):
            splits = ", ".join(sorted({other[depth].name for other in marks if depth in marks[other]})[:4])
            raise TcmError(
                f"{name} lies beside {splits}; pass `tcm prepare` --split train if those are splits, "
                "or --split none if they are classes"
            )
    return f"{name or 'files'} beside the splits"


def _without(entry: Entry, names: set[str]) -> Entry:
    return entry._replace(folders=tuple(folder for folder in entry.folders if folder not in names))


def by_table(entries: list[Entry], splits: dict[Name, str], wanted: str | None) -> list[str | None] | None:
    """The reasons to leave entries out, or None where no table gives splits."""
    kinds = set(splits.values())
    split = canonical(wanted or _TRAIN)
    if wanted == NONE or not kinds or (not wanted and (len(kinds) < 2 or split not in kinds)):
        return None
    if wanted != ALL and split not in kinds:
        raise TcmError(f"has no {wanted} split, only {', '.join(sorted(kinds)[:6])}")
    found = (splits.get((entry.source, entry.name)) for entry in entries)
    return [
        None if wanted == ALL or kind == split else f"the {kind} split" if kind else "in no split" for kind in found
    ]


def check_is_whole(entries: list[Entry], wanted: str | None) -> None:
    """Refuses to give a source without splits for one of them, unless its own name says that it is."""
    if wanted in (None, ALL, NONE) or not entries:
        return
    around = [part.name for part in shared_start({entry.path for entry in entries})]
    names = {*map(canonical, around[-3:]), *((split_of(name) or (name,))[0] for name in around[-1:])}
    if canonical(wanted or "") not in names:
        raise TcmError(f"--split {wanted}: the source has no such split")
