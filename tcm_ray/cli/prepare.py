"""`tcm prepare`."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray.api.preparing import PrepareSettings, prepare
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io import storage


@dataclass(frozen=True)
class PrepareOptions(PrepareSettings):
    """Turns images into shuffled, lossless WebDataset shards."""

    locations: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE... DEST")]
    """Folders, archives, shards, parquet, idx or .npz files, or one of digits, cifar10, mnist and fashion-mnist; then
    the folder to write."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(PrepareOptions, command, arguments)
    *sources, destination = options.locations or [""]
    made = prepare(sources, destination, progress=True, **keywords(options, PrepareSettings))
    from tcm_ray.data.prepare import REPORT, describe

    print(f"{describe(made)}\n{storage.absolute(destination)} has the shards, preview.png and {REPORT}")
