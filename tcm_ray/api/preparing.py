"""`tcm_ray.prepare`."""

import dataclasses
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
    from tcm_ray.data.listing import Choices
    from tcm_ray.data.manifest import Manifest
    from tcm_ray.data.summary import Survey


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """The keyword arguments of `prepare`, which are the command's flags."""

    size: Count | None = None
    """The side of the square images. By default 32, and 8 for digits."""
    channels: Literal[1, 3] | None = None
    """By default 1 if every image is grey."""
    labels: bool = True
    """--no-labels drops the classes."""
    labels_from: str | None = None
    """`folders`, or a CSV or JSONL file that names the images. By default what the source has."""
    label_column: str | None = None
    """The column, JSON key or array that holds the classes."""
    image_column: str | None = None
    """The column or array that holds the images, or their names."""
    split: str | None = None
    """The split to take, such as `test`; `all` for every one; `none` if no name stands for a split. By default the
    training split."""
    exclude: tuple[str, ...] = ()
    """Names or paths within the sources to leave out, such as `masks` or '*.gif'."""
    keep_masks: bool = False
    """Keep the images that look like masks or annotations of others."""
    levels: tuple[float, float] | None = None
    """The values that become black and white, in images of more than 8 bits. By default one range that fits all."""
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


Sources = storage.Location | Iterable[storage.Location]


def prepare(sources: Sources, destination: storage.Location, *, progress: bool = False, **settings: Any) -> "Manifest":
    """Turns images into shuffled, lossless WebDataset shards, and returns the manifest that describes them."""
    options = _options(settings)
    names = _names(sources)
    from tcm_ray.cluster.connection import decoding_pool
    from tcm_ray.data import prepare as preparation
    from tcm_ray.data.pixels import Recipe

    with call(progress), decoding_pool(options.ray) as pool:
        return preparation.prepare(
            names,
            storage.absolute(destination),
            Recipe(options.size or preparation.usual_size(names), options.exact, levels=options.levels),
            pool,
            seed=options.seed,
            labels=options.labels,
            choices=_choices(options),
            channels=options.channels,
            shard_samples=options.shard_samples,
            overwrite=options.overwrite,
        )


def survey(
    sources: Sources, destination: storage.Location | None = None, *, progress: bool = False, **settings: Any
) -> "Survey":
    """What `prepare` would take from the sources, and what it would leave out. Nothing is written."""
    options = _options(settings)
    names = _names(sources)
    from tcm_ray.cluster.connection import decoding_pool
    from tcm_ray.data import prepare as preparation

    ignore = None if destination is None else storage.absolute(destination)
    with call(progress), decoding_pool(options.ray) as pool:
        found = preparation.survey(names, pool, labels=options.labels, choices=_choices(options), ignore=ignore)
    return dataclasses.replace(found, channels=options.channels or found.channels)


def _options(settings: dict[str, Any]) -> PrepareSettings:
    if isinstance(settings.get("exclude"), str):
        settings = settings | {"exclude": (settings["exclude"],)}
    options = checked(PrepareSettings, settings)
    if not options.labels and (options.labels_from or options.label_column):
        raise TcmError("--no-labels leaves nothing for --labels-from or --label-column to do")
    if options.labels_from == "folders" and options.label_column:
        raise TcmError("--label-column has no effect with --labels-from folders")
    return options


def _names(sources: Sources) -> list[str]:
    names = [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not names:
        raise TcmError("give one or more sources, and then the folder to write")
    return names


def _choices(options: PrepareSettings) -> "Choices":
    from tcm_ray.data.listing import Choices

    table = options.labels_from
    return Choices(
        labels_from=table if table in (None, "folders") else storage.absolute(str(table)),
        label_column=options.label_column,
        image_column=options.image_column,
        split=options.split,
        exclude=options.exclude,
        keep_masks=options.keep_masks,
    )
