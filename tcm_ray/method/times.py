"""Time distributions, as quantile functions of uniform numbers, and the earlier time of a pair. All float64."""

import math

import numpy as np
from scipy import special

from tcm_ray.config.sections import T_MAX, T_MIN


def log_normal(uniform: np.ndarray, mean: float, deviation: float, lowest: float = T_MIN) -> np.ndarray:
    """ln t is normal, truncated to [lowest, T_MAX]."""
    # Upper tails keep their precision when the whole range lies far above the mean.
    above_lowest, above_highest = special.ndtr((mean - np.log([lowest, T_MAX])) / deviation)
    z = -special.ndtri(above_lowest + uniform * (above_highest - above_lowest))
    return np.exp(mean + deviation * z).clip(lowest, T_MAX)


def log_student(uniform: np.ndarray, t_prime: float, scale: float, freedom: float) -> np.ndarray:
    """ln t = ln t′ + scale·u, with u Student-t, truncated to (t′, T_MAX]."""
    top = special.stdtr(freedom, math.log(T_MAX / t_prime) / scale)
    u = special.stdtrit(freedom, 0.5 + uniform * (top - 0.5))
    return (t_prime * np.exp(scale * u)).clip(t_prime, T_MAX)


def earlier_time(t: np.ndarray, gap: float) -> np.ndarray:
    """r, the target's time. It stays above zero, where ln r is finite."""
    return np.maximum(t - t * gap * (1 + 8 * special.expit(-t)), 1e-6)
