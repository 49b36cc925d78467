"""Finds masks and other annotations, by their names and the images that they belong to."""

import functools
import re
from collections import Counter, defaultdict

from tcm_ray.data import words
from tcm_ray.data.listing import Entry
from tcm_ray.errors import TcmError

_MASKS = "masks or annotations of other images (--keep-masks)"
_QUALIFIERS = {"ground", "class", "object", "instance", "fine", "coarse", "map", "maps", "binary", "png", "tr", "ts"}
_MAYBE_MASK = re.compile("mask|seg|label|ann|trimap|matte|truth|gt|depth|alpha|semantic|panoptic", re.IGNORECASE)
_NEVER_A_CLASS = re.compile("(jpeg|jpg|png|rgb)?(image|img)s?")  # unlike `photo`, which stands beside `sketch`
_MOST_SIBLINGS = 12  # among more folders, `mask` and `picture_frame` are classes
_ROW = re.compile(r"#\d{8}")
Folder = tuple[str, ...]


def reasons(entries: list[Entry]) -> list[str | None]:
    """For each entry the reason to leave it out, or None."""
    by_folder: dict[Folder, list[Entry]] = defaultdict(list)
    folders = {path: tuple(part.name for part in path) for path in {entry.path for entry in entries}}
    for entry in entries:
        by_folder[folders[entry.path]].append(entry)
    whole = _mask_folders(by_folder)
    masks: set[Entry] = set()
    for folder, inside in by_folder.items():
        is_whole = any(folder[:depth] in whole for depth in range(len(folder) + 1))
        masks.update(inside if is_whole else _named_as_masks(inside))
    return [_MASKS if masks and entry in masks else None for entry in entries]


def _stem(entry: Entry) -> str:
    """The name without its suffix, and with the number of its page or row."""
    file, mark, row = entry.name.rpartition("#") if _ROW.search(entry.name) else (entry.name, "", "")
    base = file.rpartition("/")[2]
    return (base.rpartition(".")[0] or base) + mark + row[:8]


def _subject(stem: str) -> tuple[str, ...]:
    """What the names of an image and its mask share: `case 7` for case7_img and case7_mask."""
    return tuple(word for word in words.words(stem) if not (words.is_masks(word) or words.is_images(word)))


def _says(name: str, meaning: re.Pattern[str]) -> bool:
    return any(map(meaning.fullmatch, words.words(name)))


def _named_as_masks(entries: list[Entry]) -> list[Entry]:
    """Within one folder: x_mask beside x, or mask_7 beside img_7."""
    stems = [_stem(entry) for entry in entries]
    suspects = {stem for stem in stems if _MAYBE_MASK.search(stem) and _says(stem, words.MASKS)}
    _refuse_twins(entries, stems)
    if not suspects:
        return []
    subjects = {_subject(stem) for stem in stems if stem not in suspects}

    def has_image(stem: str) -> bool:
        found = words.words(stem)
        before = found[: next(index for index, word in enumerate(found) if words.is_masks(word))]  # x_mask_2
        return _subject(stem) in subjects or (bool(before) and _subject(" ".join(before)) in subjects)

    return [entry for entry, stem in zip(entries, stems, strict=True) if stem in suspects and has_image(stem)]


def _refuse_twins(entries: list[Entry], stems: list[str]) -> None:
    """x.jpg beside x.png throughout: one is a mask or a copy, and the names do not say which."""
    files = {entry.name.rpartition("/")[2]: stem for entry, stem in zip(entries, stems, strict=True)}
    counts = Counter(files.values())
    twins = [name for name, stem in files.items() if counts[stem] > 1]
    if len(twins) >= max(4, 0.9 * len(files)) and not _ROW.search(twins[0]):
        raise TcmError(
            f"images come in pairs such as {twins[0]} and {twins[1]}; have `tcm prepare` leave out the masks or "
            f"copies, as with --exclude '*.{twins[1].rpartition('.')[2]}', or pass --keep-masks"
        )


def _mask_folders(by_folder: dict[Folder, list[Entry]]) -> set[Folder]:
    children: dict[Folder, set[str]] = defaultdict(set)
    below: dict[Folder, list[list[Entry]]] = defaultdict(list)
    for folder, inside in by_folder.items():
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
            below[folder[: depth + 1]].append(inside)

    @functools.cache
    def subjects(start: Folder) -> set[tuple[str, ...]]:
        return {_subject(_stem(entry)) for inside in below[start] for entry in inside}

    def annotates(parent: Folder, name: str, other: str) -> bool:
        ours = subjects((*parent, name))
        return 2 * len(ours & subjects((*parent, other))) > len(ours)

    found = set()
    for parent, names in children.items():
        if len(names) > _MOST_SIBLINGS:
            continue
        masks = {name for name in names if _says(name, words.MASKS)}
        images = {name for name in names - masks if _says(name, words.IMAGES)}
        for name in masks:
            if _is_mask_folder(name, names - masks, images, functools.partial(annotates, parent, name)):
                found.add((*parent, name))
        for plain in (name for name in images if _NEVER_A_CLASS.fullmatch(words.key(name))):
            others = (name for name in names - masks - images if not words.split_of(name))
            found.update((*parent, name) for name in others if annotates(parent, name, plain))
    return found


def _is_mask_folder(name: str, others: set[str], images: set[str], annotates: functools.partial[bool]) -> bool:
    """Photographs of people with and without a mask are classes, and may be numbered alike."""
    rest = set(_subject(name)) - _QUALIFIERS
    if any(rest == set(_subject(other)) - _QUALIFIERS for other in (others if rest else images)):
        # gt beside images, or train_masks beside train; but not face_mask beside face, unless the files pair up
        return "mask" not in words.words(name) or any(map(annotates, others if rest else images))
    if rest and not images:
        return False
    matching = [other for other in images or others if annotates(other)]
    if images or words.key(name) not in ("mask", "label", "alpha"):
        return bool(matching) and (bool(images) or len(others) < 4)
    if len(others) == 1 and matching:
        raise TcmError(
            f"{name} and {matching[0]} hold files of the same names; pass `tcm prepare` --exclude {name} if it holds "
            "masks, or --keep-masks if it is a class"
        )
    return False
