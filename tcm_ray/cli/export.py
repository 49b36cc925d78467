"""`tcm export`."""

from dataclasses import dataclass
from typing import Annotated

import tyro
from annotated_types import Ge, Le

from tcm_ray.cli.parsing import parse
from tcm_ray.errors import TcmError, require
from tcm_ray.io import storage
from tcm_ray.models import model_folder


@dataclass(frozen=True)
class ExportOptions:
    """Writes a generator as a torch.export program that runs without this package, with a model card."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A generator folder."""
    destination: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to write."""
    steps: Annotated[int, Ge(1), Le(8)] = 1
    """Network calls for each image."""
    onnx: bool = False
    """Write an ONNX model too."""
    overwrite: bool = False
    """Replace the export that DEST holds."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(ExportOptions, command, arguments)
    model, destination = storage.absolute(options.model), storage.absolute(options.destination)
    model_folder.read_info(model)
    if options.onnx:
        require("onnxscript", "onnx", "ONNX")
    from tcm_ray.models.exporters import program

    present = storage.list_files(destination)
    if present and program.PROGRAM not in present:
        raise TcmError(f"{destination}: holds other files; export to a new or empty folder")
    if present and not options.overwrite:
        raise TcmError(f"{destination}: holds an export already; pass --overwrite to replace it")
    program.export(model, destination, options.steps, options.onnx)
    for name in present:
        if name.startswith(program.ONNX) and not options.onnx:  # it would be of the model before
            storage.remove(storage.join(destination, name))
    print(f"{destination}: exported; its {program.CARD} says how to run it")
