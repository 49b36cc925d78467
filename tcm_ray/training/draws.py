"""Everything random in a step, as a pure function of (seed, stage, step) for the global batch."""

from dataclasses import dataclass

import numpy as np

from tcm_ray.config.sections import STAGES, T_MIN, StageConfig
from tcm_ray.method import losses, times


@dataclass(frozen=True)
class Draws:
    """By row, on the host."""

    t: np.ndarray  # float32
    r: np.ndarray  # float32
    weights: np.ndarray  # the global batch's add up to the loss
    boundary: np.ndarray
    teacher: np.ndarray  # whether the target is the teacher's
    keys: np.ndarray  # int32 (N, 2), for dropout
    noise_seed: int


def draw(config: StageConfig, step: int, gap: float, rows: np.ndarray) -> Draws:
    """The draws of the given rows of the global batch."""
    random = np.random.default_rng([config.seed, STAGES.index(config.stage), step])
    uniform = random.random(config.batch)[rows]
    keys = random.integers(-(2**31), 2**31, (config.batch, 2), np.int32)[rows]
    # A run of rows is spread evenly over the workers; it starts anywhere, so that no sample is always in it.
    boundary = (np.arange(config.batch) + random.integers(config.batch)) % config.batch < config.boundary_rows
    truncated = config.stage == "stage2"
    weights = losses.truncated_row_weights(boundary, config.w_b)[rows] if truncated else 1 / config.batch
    boundary = boundary[rows]
    t = np.full(len(rows), config.t_prime)
    if truncated and config.time_distribution == "student":
        t[~boundary] = times.log_student(
            uniform[~boundary], config.t_prime, config.student_scale, config.student_freedom
        )
    else:
        lowest = config.t_prime if truncated else T_MIN
        t[~boundary] = times.log_normal(uniform[~boundary], config.time_mean, config.time_deviation, lowest)
    r = times.earlier_time(t, gap)
    return Draws(
        t.astype(np.float32),
        r.astype(np.float32),
        np.broadcast_to(weights, len(rows)).astype(np.float32),
        boundary,
        truncated & (r < config.t_prime),  # decided in float64, where t′ is exactly t′
        keys,
        int(random.integers(2**63)),
    )
