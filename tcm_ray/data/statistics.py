"""The pixel statistics of a manifest."""

from typing import Any

import numpy as np


def moments(images: np.ndarray) -> np.ndarray:
    """Each pixel's sum and sum of squares over uint8 images. They are exact, and so can be added in any order."""
    return np.stack([images.sum(0, np.int64), np.square(images, dtype=np.uint16).sum(0, np.int64)])


def from_moments(sums: np.ndarray, count: int) -> dict[str, Any]:
    """The manifest's fields."""
    mean = sums[0] / count / 127.5
    mean_square = sums[1] / count / 127.5**2
    return {
        "count": count,
        "size": sums.shape[1],
        "channels": sums.shape[3],
        "channel_means": tuple((mean.mean((0, 1)) - 1).round(6).tolist()),
        "deviation": round(max(mean_square.mean() - mean.mean() ** 2, 0) ** 0.5, 6),
        "spread": round(max((mean_square - mean**2).mean(), 0) ** 0.5, 6),
    }
