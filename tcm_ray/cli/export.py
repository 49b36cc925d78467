"""`tcm export`."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray.api.converting import ExportSettings, export
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io import storage
from tcm_ray.io.console import show


@dataclass(frozen=True)
class ExportOptions(ExportSettings):
    """Writes a generator as a torch.export program that runs without this package, with a model card."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A generator folder."""
    destination: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to write."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(ExportOptions, command, arguments)
    export(options.model, options.destination, **keywords(options, ExportSettings))
    show(f"{storage.absolute(options.destination)}: exported; its README.md says how to run it")
