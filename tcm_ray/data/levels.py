"""Brings samples of more than 8 bits to 8, with one range for a whole collection."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tcm_ray.errors import TcmError

Levels = tuple[float, float]  # the values that become black and white
SIXTEEN_BITS = (0.0, 65535.0)
_UNIT = (0.0, 1.0)
_EIGHT_BITS = (0.0, 255.0)
_NO_DATA = (-32768, -32767, -9999, 65535)  # also a sensor's stuck pixels
_LARGEST = 1e9  # no data is also written as the extremes of 32-bit integers and floats


class Extent(NamedTuple):
    """The least and greatest value of some images."""

    is_float: bool
    low: float
    high: float

    @property
    def nominal(self) -> Levels:
        """The range that the type suggests, which is used until the whole collection has been seen."""
        if not self.is_float:
            return SIXTEEN_BITS
        return _UNIT if self.high <= 1 else _EIGHT_BITS

    @property
    def fitting(self) -> Levels:
        """A customary range if the values fill a quarter of it, and otherwise their own."""
        customary = [_UNIT, _EIGHT_BITS] if self.is_float else [SIXTEEN_BITS]
        if not self.is_float:
            customary.append((0.0, 2.0 ** max(int(self.high).bit_length(), 8) - 1))
        for low, high in customary:
            if self.low >= low and high / 4 <= self.high <= high:
                return low, high
        if self.low == self.high:
            return self.nominal
        return self.low, self.high


def extent(samples: np.ndarray) -> Extent:
    """Leaves out what stands for no data."""
    values = samples[(samples > -_LARGEST) & (samples < _LARGEST)] if samples.itemsize > 2 else samples
    values = values[np.isfinite(values) & ~np.isin(values, _NO_DATA)]
    low, high = (float(values.min()), float(values.max())) if values.size else (np.inf, -np.inf)
    return Extent(samples.dtype.kind == "f", low, high)


def merged(extents: Iterable[Extent]) -> list[Extent]:
    """One extent for all that share a nominal range."""
    by_range: dict[Levels, Extent] = {}
    for found in extents:
        known = by_range.get(found.nominal, found)
        by_range[found.nominal] = Extent(found.is_float, min(found.low, known.low), max(found.high, known.high))
    return list(by_range.values())


def choose(extents: list[Extent]) -> tuple[Levels | None, bool]:
    """The collection's range if it has one, and whether images that took their nominal range must be decoded again."""
    extents = [found for found in merged(extents) if found.low <= found.high]
    if len({found.is_float for found in extents}) > 1:
        if len(extents) == 2 and all(found.fitting == found.nominal for found in extents):
            return None, False
        spans = " and ".join(f"{'floats' if e.is_float else 'integers'} in {e.low:g}..{e.high:g}" for e in extents)
        raise TcmError(f"the images hold {spans}; give `tcm prepare` one range as --levels, or --exclude some")
    if not extents:
        return None, False
    whole = Extent(extents[0].is_float, min(e.low for e in extents), max(e.high for e in extents))
    return whole.fitting, any(found.nominal != whole.fitting for found in extents)


def to_bytes(samples: np.ndarray, levels: Levels) -> np.ndarray:
    """Values outside the range are clipped, and NaN is black."""
    low, high = levels
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = (samples - np.float32(low)) * np.float32(255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
