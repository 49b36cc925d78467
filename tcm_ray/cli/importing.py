"""`tcm import`."""

from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray.api.converting import ImportSettings, import_model
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io import storage
from tcm_ray.io.console import show


@dataclass(frozen=True)
class ImportOptions(ImportSettings):
    """Turns a diffusers model, or an EDM, EDM2, ECT or TCM checkpoint, into a generator folder. None of it is run."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """A diffusers pipeline's folder or Hub name, such as google/ddpm-cifar10-32; or a .pkl or .pth file."""
    destination: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]


def main(command: str, arguments: list[str]) -> None:
    options = parse(ImportOptions, command, arguments)
    info = import_model(options.source, options.destination, progress=True, **keywords(options, ImportSettings))
    spec = info.backbone
    what = f"a {info.stage} {spec.kind} model for {spec.size}×{spec.size} images, licence {info.licence}"
    show(f"{storage.absolute(options.destination)}: {what}")
