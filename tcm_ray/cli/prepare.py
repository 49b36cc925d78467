"""`tcm prepare`."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray.api.preparing import PrepareSettings, prepare, survey
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io import storage
from tcm_ray.io.console import show


@dataclass(frozen=True)
class PrepareOptions(PrepareSettings):
    """Turns images into shuffled, lossless WebDataset shards."""

    locations: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE... DEST")]
    """Folders, archives, shards, parquet, Arrow, idx, .npy or .npz files, or one of digits, cifar10, mnist and
    fashion-mnist; then the folder to write."""
    dry_run: bool = False
    """Only print what was understood of the sources. With one source, DEST may be left out."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(PrepareOptions, command, arguments)
    settings = keywords(options, PrepareSettings)
    *sources, destination = options.locations or [""]
    if options.dry_run:
        places = (sources, destination) if sources or not destination else ([destination], None)
        for line in survey(*places, progress=True, **settings).lines():
            show(line)
        return
    made = prepare(sources, destination, progress=True, **settings)
    from tcm_ray.data.destination import PREVIEW, REPORT
    from tcm_ray.data.prepare import describe

    show(describe(made))
    show(f"{storage.absolute(destination)} has the shards, {PREVIEW} and {REPORT}")
