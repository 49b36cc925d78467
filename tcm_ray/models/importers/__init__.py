"""Readers of other projects' models."""

from typing import TYPE_CHECKING

from tcm_ray.io import hub, storage
from tcm_ray.models import model_folder
from tcm_ray.models.model_folder import ModelInfo

if TYPE_CHECKING:
    from tcm_ray.models.backbone import Backbone


def anchored(source: str) -> str:
    """The same model from any working directory: a location made absolute, or a Hub name as it is."""
    return source if hub.is_name(source) else storage.absolute(source)


def is_foreign(source: str) -> bool:
    """Whether this is something to import, and not a generator folder."""
    if hub.is_name(source) or storage.exists(source) or storage.exists(storage.join(source, "model_index.json")):
        return True
    config = storage.join(source, model_folder.CONFIG)
    return storage.exists(config) and b'"_diffusers_version"' in storage.read(config, length=1 << 16)


def read(source: str) -> tuple[ModelInfo, "Backbone"]:
    """Reads a published checkpoint, which is a file, or a diffusers pipeline."""
    from tcm_ray.models.importers import diffusers, published

    is_file = not hub.is_name(source) and (storage.exists(source) or not storage.list_files(source))
    return published.read_model(source) if is_file else diffusers.read(source)
