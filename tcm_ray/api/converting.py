"""`tcm_ray.import_model` and `tcm_ray.export`."""

from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Le

from tcm_ray.api.calling import call, checked
from tcm_ray.errors import TcmError, require
from tcm_ray.io import storage
from tcm_ray.models import importers, model_folder
from tcm_ray.models.model_folder import ModelInfo


@dataclass(frozen=True, kw_only=True)
class ImportSettings:
    """The keyword arguments of `import_model`, which are the command's flags."""

    step: Annotated[int, Ge(0)] | None = None
    """The training step at which the weights were taken, which the files do not say."""
    overwrite: bool = False
    """Replace the generator that DEST holds."""


def import_model(
    source: storage.Location, destination: storage.Location, *, progress: bool = False, **settings: Any
) -> ModelInfo:
    """Makes a generator folder of a diffusers pipeline, by folder or Hub name, or of a published checkpoint."""
    options = checked(ImportSettings, settings)
    with call(progress):
        origin = importers.anchored(storage.text(source))
        folder = storage.absolute(destination)
        if any(model_folder.revision(folder)) and not options.overwrite:
            raise TcmError(f"{folder}: holds a model already; pass --overwrite to replace it")
        if importers.is_foreign(folder):
            raise TcmError(f"{folder}: is a file or a diffusers model; import to a new folder")
        info, network = importers.read(origin)
        info = info.changed(step=options.step)
        model_folder.save(folder, info, network.tensors())
        return info


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """The keyword arguments of `export`, which are the command's flags."""

    steps: Annotated[int, Ge(1), Le(8)] = 1
    """Network calls for each image."""
    onnx: bool = False
    """Write an ONNX model too."""
    overwrite: bool = False
    """Replace the export that DEST holds."""


def export(model: storage.Location, destination: storage.Location, **settings: Any) -> None:
    """Writes a generator as a `torch.export` program that runs without this package, with a model card."""
    options = checked(ExportSettings, settings)
    with call(progress=False):
        source = storage.absolute(model)
        folder = storage.absolute(destination)
        model_folder.read_info(source)
        if options.onnx:
            require("onnxscript", "onnx", "ONNX")
        from tcm_ray.models.exporters import program

        present = [name for name in storage.list_files(folder) if not name.startswith(storage.PARTIAL)]
        if present and program.PROGRAM not in present:
            raise TcmError(f"{folder}: holds other files; export to a new or empty folder")
        if present and not options.overwrite:
            raise TcmError(f"{folder}: holds an export already; pass --overwrite to replace it")
        program.export(source, folder, options.steps, options.onnx)
