"""`tcm prepare`."""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro
from annotated_types import Ge, Lt

from tcm_ray import storage
from tcm_ray.cli.parsing import parse
from tcm_ray.config import Count
from tcm_ray.errors import TcmError


@dataclass(frozen=True)
class Options:
    """Turns images into shuffled, lossless WebDataset shards."""

    locations: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE... DEST")]
    """Folders, archives, shards, parquet, idx or .npz files, or one of digits, cifar10, mnist and fashion-mnist; then
    the folder to write."""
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


def main(command: str, arguments: list[str]) -> None:
    options = parse(Options, command, arguments)
    if len(options.locations) < 2:
        raise TcmError("give one or more sources, and then the folder to write")
    from tcm_ray.cluster.connection import decoding_pool
    from tcm_ray.data import prepare
    from tcm_ray.data.pixels import Recipe

    *sources, destination = options.locations
    destination = storage.absolute(destination)
    with decoding_pool(options.ray) as pool:
        made = prepare.prepare(
            sources,
            destination,
            Recipe(options.size or prepare.usual_size(sources), options.exact),
            pool,
            seed=options.seed,
            labels=options.labels,
            channels=options.channels,
            shard_samples=options.shard_samples,
            overwrite=options.overwrite,
        )
    print(f"{prepare.describe(made)}\n{destination} has the shards, preview.png and {prepare.REPORT}")
