"""Starting models, as generator folders."""

import contextlib
import tempfile

from tcm_ray.io import storage
from tcm_ray.models import importers, model_folder
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.training import run_folder
from tcm_ray.training.chain import Link


class Starts(contextlib.ExitStack):
    """Imports what is not a generator folder yet, once, into a folder that lasts for the block."""

    def __init__(self) -> None:
        super().__init__()
        self.imported: dict[str, str] = {}

    def folder(self, init: str) -> str:
        if init not in self.imported and importers.is_foreign(init):
            info, network = importers.read(init)
            folder = self.enter_context(tempfile.TemporaryDirectory(dir=storage.cache_folder("scratch")))
            model_folder.save(folder, info, network.tensors())
            self.imported[init] = folder
        return self.imported.get(init, init)

    def describe(self, init: str) -> ModelInfo:
        return model_folder.read_info(self.folder(init))

    def of(self, link: Link, own_folder: str) -> str | None:
        """A model that the call names is read afresh, so that a change in it shows. Otherwise the copy serves."""
        if not link.config.init:
            return None
        copy = storage.join(own_folder, run_folder.START)
        return copy if "init" not in link.given and model_folder.holds_model(copy) else self.folder(link.config.init)
