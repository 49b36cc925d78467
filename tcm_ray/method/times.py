"""Time distributions, as quantile functions of uniform numbers, and the earlier time of a pair. All float64."""

import math
from typing import NamedTuple

import numpy as np

T_MIN = 0.002
T_MAX = 80.0


class TimeRange(NamedTuple):
    """The times at which a model is trained and sampled."""

    lowest: float = T_MIN
    highest: float = T_MAX


def log_normal(uniform: np.ndarray, mean: float, deviation: float, span: TimeRange) -> np.ndarray:
    """ln t is normal, truncated to the range."""
    from scipy import special

    # Upper tails keep their precision when the whole range lies far above the mean.
    above_lowest, above_highest = special.ndtr((mean - np.log(span)) / deviation)
    z = -special.ndtri(above_lowest + uniform * (above_highest - above_lowest))
    return np.exp(mean + deviation * z).clip(*span)


def log_student(uniform: np.ndarray, scale: float, freedom: float, span: TimeRange) -> np.ndarray:
    """ln t = ln lowest + scale·u, with u Student-t, truncated to the range."""
    from scipy import special

    top = special.stdtr(freedom, math.log(span.highest / span.lowest) / scale)
    u = special.stdtrit(freedom, 0.5 + uniform * (top - 0.5))
    return (span.lowest * np.exp(scale * u)).clip(*span)


def earlier_time(t: np.ndarray, gap: float) -> np.ndarray:
    """r, the target's time. It stays above zero, where ln r is finite."""
    return np.maximum(t - t * gap * (1 + 8 / (1 + np.exp(t))), 1e-6)
