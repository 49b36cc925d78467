"""Everything random in a step, as a pure function of (seed, objective, step) for the global batch."""

from dataclasses import dataclass

import numpy as np

from tcm_ray.method.objectives import Objective
from tcm_ray.method.times import TimeRange


@dataclass(frozen=True)
class Draws:
    """An objective's `Times` in float32, with each row's key. By row, on the host."""

    t: np.ndarray
    r: np.ndarray
    weights: np.ndarray
    boundary: np.ndarray
    teacher: np.ndarray
    keys: np.ndarray  # int32 (N, 2), for dropout
    noise_seed: int


def draw(objective: Objective, seed: int, step: int, gap: float | None, span: TimeRange, rows: np.ndarray) -> Draws:
    """The draws of the given rows of the global batch."""
    random = np.random.default_rng([seed, objective.seed_stream, step])
    uniform = random.random(objective.batch)[rows]
    keys = random.integers(-(2**31), 2**31, (objective.batch, 2), np.int32)[rows]
    # A run of places is spread evenly over the workers; it starts anywhere, so that no sample is always in it.
    places = (rows + random.integers(objective.batch)) % objective.batch
    t, r, weights, boundary, teacher = objective.draw(uniform, places, gap, span)
    t, r, weights = (values.astype(np.float32) for values in (t, r, weights))
    return Draws(t, r, weights, boundary, teacher, keys, int(random.integers(2**63)))
