"""Dropout whose masks are a hash of (row key, block, element).

They do not depend on how rows are cut into workers and micro-batches, and any network of the same shape shares them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Dropout(NamedTuple):
    """The dropout of a training pass."""

    keys: Tensor  # int32 (N, 2)
    rate: float | None  # without one, a network's dropout layers keep their own
    up_to: int | None = None  # the highest resolution

    def reaches(self, shape: tuple[int, ...]) -> bool:
        """Whether there is dropout on a row of this shape."""
        return not (self.up_to and len(shape) == 3 and shape[-1] > self.up_to)


class ElementCodes:
    """Keeps `element_codes` on the devices where they have been needed."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, tuple[int, ...], torch.device], Tensor] = {}

    def of(self, block: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if (block, shape, device) not in self._made:
            self._made[block, shape, device] = element_codes(block, shape).to(device)
        return self._made[block, shape, device]


def element_codes(block: int, shape: tuple[int, ...]) -> Tensor:
    """A fixed random int32 for each element of one row, with channels last in memory."""
    words = np.random.Philox(key=block).random_raw(math.prod(shape)).astype(np.uint32).view(np.int32)
    return torch.from_numpy(words).reshape(1, *shape[1:], shape[0]).movedim(-1, 1)


def mask(codes: Tensor, keys: Tensor, rate: float) -> Tensor:
    """0 or 1/(1 − rate) for each row and element. `keys` is int32 (N, 2); the hash is xor, multiply, compare."""
    offset, factor = keys.reshape(-1, 2, *[1] * codes.ndim).unbind(1)
    hashed = (codes.movedim(1, -1) ^ offset[:, 0]).mul_(factor[:, 0] | 1)
    kept = hashed.ge_(round(rate * 2**32) - 2**31)
    return (kept * (1 / (1 - rate))).movedim(-1, 1)
