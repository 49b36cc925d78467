"""`tcm import`."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from annotated_types import Ge

from tcm_ray.cli.parsing import parse
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.models.model_folder import ModelInfo

PUBLISHED_LICENCE = "CC-BY-NC-SA-4.0"
_IMAGENET_MID_TIME = 1.526


@dataclass(frozen=True)
class ImportOptions:
    """Turns a published EDM, EDM2, ECT or TCM checkpoint into a generator folder, without running its code."""

    file: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="FILE")]
    """A .pkl or .pth file."""
    destination: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    step: Annotated[int, Ge(0)] | None = None
    """The training step at which the weights were taken, which the files do not say."""
    overwrite: bool = False
    """Replace the generator that DEST holds."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(ImportOptions, command, arguments)
    source, destination = storage.absolute(options.file), storage.absolute(options.destination)
    taken = (storage.exists(storage.join(destination, name)) for name in (model_folder.CONFIG, model_folder.WEIGHTS))
    if any(taken) and not options.overwrite:
        raise TcmError(f"{destination}: holds a model already; pass --overwrite to replace it")
    from tcm_ray.evaluation.weights import sha256
    from tcm_ray.models.importers import published

    with storage.reading(source) as path, open(path, "rb") as file:
        found, digest = published.read(file, source), sha256(path)
    spec = found.network.spec
    papers_mid_time = _IMAGENET_MID_TIME if spec.kind == "edm2" else 1.0
    info = ModelInfo.checked(
        source,
        stage=found.stage,
        backbone=spec,
        t_prime=found.t_prime,
        mid_time=max(papers_mid_time, found.t_prime or 0),
        class_names=tuple(map(str, range(spec.classes))),
        step=options.step,
        gap=found.gap,
        licence=PUBLISHED_LICENCE,
        lineage=({"stage": found.stage, "imported": storage.name(source), "sha256": digest},),
    )
    model_folder.save(destination, info, found.network.state_dict())
    print(f"{destination}: a {found.stage} {spec.kind} model for {spec.size}×{spec.size} images, {PUBLISHED_LICENCE}")
