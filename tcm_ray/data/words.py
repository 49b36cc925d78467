"""The words in the names of files, folders and columns, and what they usually mean."""

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")
_SPLITS = {
    "train": "train|training|trainval",
    "validation": "val|valid|validate|validation|dev",
    "test": "test|tests|testing|eval|evaluation|holdout|heldout",
    "prediction": "pred|predict|prediction|inference|submission",
}
_FILLER = "sets?|data|dataset|images?|imgs?|split|part|batch|of|x"

IMAGES = re.compile(r"(jpeg|jpg|png|rgb)?(image|img|photo|pic|picture|frame|input|original)s?|rgb|raw|sat|orig")
MASKS = re.compile(
    r"(mask|seg|segmap|segmentation|label|labelmap|annotation|anno|trimap|matte|groundtruth|gt)s?"
    r"|truth|depth|alpha|semantic|panoptic|ann"
)
# In order of preference. Only the first are taken from parquet and from a sample's JSON, which hold much else.
PLAIN_LABEL_KEYS = ("label", "labels", "cls", "class", "classid", "classname", "labelid", "labelname")
LABEL_KEYS = (*PLAIN_LABEL_KEYS, "classes", "category", "categoryid", "target", "breed", "species", "diagnosis")


def words(name: str) -> list[str]:
    """`trainImages_2017` has train, images and 2017."""
    return [word.lower() for word in _WORD.findall(name)]


def key(name: str) -> str:
    """One spelling of a column's name."""
    return "".join(words(name))


def find_key(names: list[str], wanted: str | None, usual: tuple[str, ...]) -> str | None:
    """The name that was asked for or, if none was, the first usual one."""
    if wanted in names:
        return wanted
    spelt = {_remembered_key(name): name for name in names}
    return next((spelt[name] for name in ((key(wanted),) if wanted else usual) if name in spelt), None)


_remembered_key = functools.lru_cache(maxsize=1024)(key)


def is_images(word: str) -> bool:
    """Whether a name says that it holds images."""
    return bool(IMAGES.fullmatch(word))


def is_masks(word: str) -> bool:
    """Whether a name says that it holds masks."""
    return bool(MASKS.fullmatch(word))


def image_column(names: list[str]) -> str | None:
    """Which of several columns or arrays of pictures holds the images, if their names tell."""
    unmasked = [name for name in names if not any(map(is_masks, words(name)))] or names
    plain = [name for name in unmasked if is_images(key(name)) or key(name) in ("x", "data")]
    named = [name for name in unmasked if any(map(is_images, words(name)))]
    return next((found[0] for found in (unmasked, plain, named) if len(found) == 1), None)


@functools.lru_cache(maxsize=4096)
def split_of(name: str) -> tuple[str, tuple[str, ...]] | None:
    """The split that a name speaks of, and the words that say something else: (test, seg) for `seg_test_2`."""
    found = words(name.replace("t10k", "test"))
    for word in found:
        for split, spellings in _SPLITS.items():
            if re.fullmatch(f"({spellings})({_FILLER})?", word):
                return split, tuple(w for w in found if w != word and not re.fullmatch(rf"{_FILLER}|\d+", w))
    return None
