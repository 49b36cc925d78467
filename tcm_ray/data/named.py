"""Sources that are typed rather than pointed at: well-known data sets, and brace patterns."""

import contextlib
import itertools
import os
import re
import sys

import numpy as np
from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from tcm_ray.errors import TcmError
from tcm_ray.io import storage

NAMES = ("digits", "cifar10", "mnist", "fashion-mnist")
DIGITS_SIZE = 8
_MAX_EXPANSION = 100_000
_FASHION = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")


def is_named(source: str) -> bool:
    """A file or folder of that name comes first."""
    return source in NAMES and not os.path.exists(source)


def class_names(sources: list[str]) -> tuple[str, ...]:
    """The names of a well-known data set's classes, where its files have only numbers."""
    return _FASHION if sources == ["fashion-mnist"] and is_named(sources[0]) else ()


def locations(source: str) -> list[str]:
    """The files or folders that a typed source stands for."""
    if is_named(source):
        return [_digits() if source == "digits" else _fetch(source)]
    location = storage.absolute(source)
    if "{" not in source or os.path.exists(location):
        return [location]
    try:
        if any(len(number) > 7 and int(number) > _MAX_EXPANSION for number in _range_ends(location)):
            raise OverflowError
        expanded = list(itertools.islice(braceexpand(location), _MAX_EXPANSION + 1))
        if len(expanded) > _MAX_EXPANSION:
            raise OverflowError
    except UnbalancedBracesError as error:
        raise TcmError(f"{source}: unbalanced braces") from error
    except OverflowError:
        raise TcmError(f"{source}: expands past the limit of {_MAX_EXPANSION:,} files") from None
    return expanded


def _range_ends(pattern: str) -> list[str]:
    """braceexpand builds each range in memory before it yields a name."""
    return [number for pair in re.findall(r"\{-?(\d+)\.\.-?(\d+)", pattern) for number in pair]


def _digits() -> str:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak), with levels 0..16 spread over 0..255."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    location = str(storage.cache_folder("sources") / "digits.npz")
    with storage.writing(location) as path, open(path, "wb") as file:
        np.savez(file, (digits.images * (255 / 16)).round().astype(np.uint8), digits.target)
    return location


def _fetch(name: str) -> str:
    from torchvision import datasets

    root = storage.cache_folder("sources", name)
    kind = {"cifar10": datasets.CIFAR10, "mnist": datasets.MNIST, "fashion-mnist": datasets.FashionMNIST}[name]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            fetched = kind(root, download=True)
    except (OSError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise TcmError(f"{name} could not be downloaded ({reason}); fetch it elsewhere and pass its path") from error
    return str(root / fetched.base_folder) if name == "cifar10" else fetched.raw_folder
