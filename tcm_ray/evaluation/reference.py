"""Statistics of the real images: computed once and kept beside the shards, or read from a published file."""

import contextlib
import hashlib
import zipfile
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.evaluation.distances import Gaussian
from tcm_ray.evaluation.features import Extractor
from tcm_ray.evaluation.summary import Summary, summarise
from tcm_ray.io import storage
from tcm_ray.runtime.distributed import ProcessGroup

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Reference:
    """The real images' statistics, and which images they are of."""

    summary: Summary
    fingerprint: str


def _read(location: str, extractor: Extractor, with_vectors: bool) -> Summary:
    try:
        with storage.open_read(location) as file, np.load(file, allow_pickle=False) as arrays:
            mean, covariance = (torch.from_numpy(arrays[name].astype(np.float64)) for name in ("mu", "sigma"))
            vectors = torch.from_numpy(arrays["vectors"]) if with_vectors and "vectors" in arrays else None
    except TcmError:
        raise
    except (KeyError, ValueError, TypeError, EOFError, OSError, zipfile.BadZipFile) as error:
        raise TcmError(f"{location}: not an .npz file with `mu` and `sigma`") from error
    if mean.shape != (extractor.width,) or covariance.shape != (extractor.width, extractor.width):
        raise TcmError(f"{location}: has {mean.numel()} features, but {extractor.identity} gives {extractor.width}")
    if not (mean.isfinite().all() and covariance.isfinite().all()):
        raise TcmError(f"{location}: holds values that are not finite")
    return Summary(Gaussian(mean, covariance), vectors)


def published(location: str, extractor: Extractor) -> Reference:
    """EDM's and ADM's files. Their `mu` and `sigma` cover the whole data set; ADM's images do not."""
    summary = _read(location, extractor, with_vectors=True)
    return Reference(summary, "npz-" + hashlib.sha256(summary.gaussian.mean.numpy().tobytes()).hexdigest()[:16])


def of_shards(
    shards: Shards,
    extractor: Extractor,
    group: ProcessGroup,
    with_vectors: bool,
    on_progress: Callable[[int, int], None],
) -> Reference:
    """Reads a data set's statistics, or computes and keeps them."""
    name = f"{extractor.identity}-{shards.manifest.fingerprint}-v{FORMAT_VERSION}.npz"
    # The second place serves when the shards are read-only.
    places = [storage.join(shards.folder, "statistics", name), str(storage.cache_folder("statistics") / name)]
    summary = None
    for place in places:
        with contextlib.suppress(TcmError):
            summary = summary or _read(place, extractor, with_vectors)
    if not all(group.gather(summary is not None)) or summary is None:
        (summary,) = summarise(
            lambda start, stop: shards.rows(start, stop).images,
            shards.manifest.count,
            [extractor],
            group,
            True,
            on_progress,
        )
        group.on_leader(_keep, places, summary)
    return Reference(summary, shards.manifest.fingerprint)


def _keep(places: list[str], summary: Summary) -> None:
    for place in places:
        with contextlib.suppress(TcmError), storage.writing(place) as path, open(path, "wb") as file:
            gaussian = summary.gaussian
            np.savez(file, mu=gaussian.mean, sigma=gaussian.covariance, vectors=np.asarray(summary.vectors))
        if storage.exists(place):
            return
