"""Dropout whose masks are a hash of (row key, block, element).

They do not depend on how rows are cut into workers and micro-batches, and any network of the same shape shares them.
"""

import math

import numpy as np
import torch
from torch import Tensor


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
