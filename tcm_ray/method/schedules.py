"""What changes with the step. Steps count from zero: `step` updates have been made already."""

import math


def gap(step: int, base: float, period: int, smallest: float) -> float:
    """q^−(⌊step / period⌋ + 1), but no less than `smallest`."""
    return max(base ** -(step // period + 1), smallest)


def learning_rate(step: int, rate: float, decay_from: int | None, warmup: int) -> float:
    """The rate, rising over `warmup` steps and falling as 1/√step from `decay_from`."""
    decay = math.sqrt(max(step / decay_from, 1)) if decay_from else 1
    return rate / decay * min((step + 1) / max(warmup, 1), 1)


def power_average_decay(step: int, gamma: float) -> float:
    """The share of the old average that the update after `step` others keeps."""
    return (1 - 1 / (step + 1)) ** (gamma + 1)


def radam_as_adam(step: int, beta2: float, epsilon: float) -> tuple[float, float]:
    """The factor on Adam's rate, and the ε, with which Adam's update is RAdam's.

    Torch fuses only Adam, and only a fused optimizer can skip a non-finite step without asking the host.
    """
    count = step + 1
    limit = 2 / (1 - beta2) - 1
    correction = 1 - beta2**count
    length = limit - 2 * count * beta2**count / correction
    if length <= 5:  # plain momentum: an ε this large hides the second moment
        return 1e15, 1e15
    rectifier = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    return math.sqrt(rectifier), epsilon / math.sqrt(correction)
