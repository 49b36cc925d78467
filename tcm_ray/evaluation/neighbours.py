"""Samples beside their nearest training images, which shows memorising."""

import numpy as np
import torch

from tcm_ray.data.shards import Shards
from tcm_ray.runtime.distributed import ProcessGroup


def nearest(samples: np.ndarray, shards: Shards, group: ProcessGroup, count: int = 3) -> np.ndarray:
    """For each sample, the closest real images in pixel space: uint8 (N, count, H, W, C), nearest first."""
    queries = torch.tensor(samples).flatten(1).double()

    def closest(images: np.ndarray) -> np.ndarray:
        """Keeps only the images that are among some sample's nearest."""
        return images[np.unique(ranked(images))]

    def ranked(images: np.ndarray) -> np.ndarray:
        distances = torch.cdist(queries, torch.tensor(images).flatten(1).double())
        return distances.topk(min(count, len(images)), largest=False).indices.numpy()

    def search_share() -> np.ndarray:
        found = samples[:0]
        for number in np.array_split(np.arange(shards.manifest.block_count), group.size)[group.rank]:
            found = closest(np.concatenate([found, shards.block(int(number)).images]))
        return found

    candidates = np.concatenate(group.each(search_share))
    return candidates[ranked(candidates)]
