"""`tcm_ray.prepare`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from annotated_types import Ge, Lt

from tcm_ray.api.calling import call, checked
from tcm_ray.config.sections import Count
from tcm_ray.errors import TcmError
from tcm_ray.io import storage

if TYPE_CHECKING:
    from tcm_ray.data.manifest import Manifest


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """The keyword arguments of `prepare`, which are the command's flags."""

    size: Count | None = None
    """The side of the square images. By default 32, and 8 for digits."""
    channels: Literal[1, 3] | None = None
    """By default 1 if every image is grey."""
    labels: bool = True
    """--no-labels drops the classes."""
    exact: bool = False
    """The paper's ImageNet recipe to the letter: no EXIF rotation, colour profiles or fast JPEG scaling."""
    seed: Annotated[int, Ge(0), Lt(2**32)] = 0
    """Of the shuffle."""
    shard_samples: Count | None = None
    """About how many samples a shard holds. By default 32 MB of pixels."""
    overwrite: bool = False
    """Replace the data set that DEST holds."""
    ray: bool = True
    """--no-ray keeps to this machine even where there is a cluster."""


def prepare(
    sources: storage.Location | Iterable[storage.Location],
    destination: storage.Location,
    *,
    progress: bool = False,
    **settings: Any,
) -> "Manifest":
    """Turns images into shuffled, lossless WebDataset shards, and returns the manifest that describes them."""
    options = checked(PrepareSettings, settings)
    names = [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not names:
        raise TcmError("give one or more sources, and then the folder to write")
    from tcm_ray.cluster.connection import decoding_pool
    from tcm_ray.data import prepare as preparation
    from tcm_ray.data.pixels import Recipe

    with call(progress), decoding_pool(options.ray) as pool:
        return preparation.prepare(
            names,
            storage.absolute(destination),
            Recipe(options.size or preparation.usual_size(names), options.exact),
            pool,
            seed=options.seed,
            labels=options.labels,
            channels=options.channels,
            shard_samples=options.shard_samples,
            overwrite=options.overwrite,
        )
