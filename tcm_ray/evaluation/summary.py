"""One pass over a set of images, shared out over a process group, that keeps what every metric needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tcm_ray.errors import TcmError
from tcm_ray.evaluation.distances import Gaussian, inception_score
from tcm_ray.evaluation.features import Extractor, Features
from tcm_ray.runtime.distributed import ProcessGroup

KEPT_VECTORS = 10_000  # for KID, precision and recall; everything else is a running sum
CHUNK = 512  # the unit of work, so that batches are the same for any number of workers
_SPLITS = 10
_INCEPTION_CLASSES = 1008

Images = Callable[[int, int], np.ndarray]  # uint8 rows start..stop


@dataclass(frozen=True)
class Summary:
    """What the metrics need of a set of images."""

    gaussian: Gaussian
    vectors: Tensor | None = None
    inception_score: tuple[float, float] | None = None


class _Sums:
    def __init__(self, width: int, count: int, keep: bool, device: torch.device) -> None:
        self.count = count
        self.first = torch.zeros(width, dtype=torch.float64, device=device)
        self.second = torch.zeros(width, width, dtype=torch.float64, device=device)
        self.kept = torch.zeros(min(count, KEPT_VECTORS) if keep else 0, width)
        self.by_split = torch.zeros(_SPLITS, _INCEPTION_CLASSES + 1, dtype=torch.float64, device=device)

    def add(self, start: int, features: Features) -> None:
        vectors = features.vectors.double()
        self.first += vectors.sum(0)
        self.second.addmm_(vectors.T, vectors)
        kept = self.kept[start : start + len(vectors)]
        kept.copy_(features.vectors[: len(kept)])
        if features.logits is not None:
            chances = features.logits.double().softmax(1)
            splits = torch.arange(start, start + len(vectors), device=vectors.device) * _SPLITS // self.count
            self.by_split.index_add_(0, splits, torch.cat([chances, torch.special.entr(chances).sum(1, True)], 1))

    def finish(self, group: ProcessGroup) -> Summary:
        first, second, kept, by_split = map(group.sum, (self.first, self.second, self.kept, self.by_split))
        if not second.isfinite().all():
            raise TcmError("the feature network gave values that are not finite; check its weights")
        mean = first / self.count
        covariance = (second - self.count * mean.outer(mean)) / (self.count - 1)
        score = inception_score(by_split[:, :-1], by_split[:, -1]) if by_split.any() else None
        return Summary(Gaussian(mean, covariance), kept if len(kept) else None, score)


def summarise(
    images: Images,
    count: int,
    extractors: Sequence[Extractor],
    group: ProcessGroup,
    keep: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, count: None,
) -> list[Summary]:
    """Passes the images through each extractor. With `keep`, the first vectors are kept too."""
    if count < 2:
        raise TcmError(f"a distance needs at least 2 images, not {count}")
    sums = [_Sums(extractor.width, count, keep, group.device) for extractor in extractors]

    def add_share() -> None:
        for start in range(group.rank * CHUNK, count, group.size * CHUNK):
            pixels = images(start, min(start + CHUNK, count))
            for extractor, total in zip(extractors, sums, strict=True):
                total.add(start, extractor(pixels))
            on_progress(min(start + group.size * CHUNK, count), count)

    group.each(add_share)
    return [total.finish(group) for total in sums]
