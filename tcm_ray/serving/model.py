"""The generator being served. A new one is loaded and warmed beside it; a broken one never replaces it."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tcm_ray.config.sections import SamplingPrecision
from tcm_ray.errors import TcmError, UnreachableError
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator

_log = logging.getLogger("ray.serve")


class ServedModel:
    """The generator at a location, kept up to date."""

    def __init__(self, location: str, precision: SamplingPrecision = "float32") -> None:
        self.location = location
        self._precision = precision
        self._tried = self._revision()
        self.generator = self._load()
        self.reload_error: str | None = None
        self._reloading = threading.Lock()

    def _revision(self) -> tuple[str, ...]:
        return self.location, *model_folder.revision(self.location)

    def _load(self) -> Generator:
        # In a thread that ends: each living thread keeps its own OpenMP pool, and a second pool slows the batcher's.
        with ThreadPoolExecutor(1) as loader:
            return loader.submit(self._warm_generator).result()

    def _warm_generator(self) -> Generator:
        generator = Generator.load(self.location, precision=self._precision)
        for count in (1, min(generator.batch_size, 8)):
            if not generator.unclipped(generator.requests(range(count), 1)).isfinite().all():
                raise TcmError(f"{self.location}: draws values that are not finite")
        return generator

    def reload(self, location: str | None = None) -> None:
        """Takes the model at the location, if it has changed."""
        with self._reloading:
            self.location = location or self.location
            try:
                revision = self._revision()
                if revision != self._tried:
                    self._tried = revision
                    self.generator = self._load()
                    self.reload_error = None
            except UnreachableError:
                self._tried = ()  # the model may be fine, so the watcher tries again
            except Exception as error:  # whatever it is, the old model serves on
                self.reload_error = str(error).replace(self.location, "the new model")
                _log.warning("The old model is kept: %s", error)

    def watch(self, seconds: float) -> None:
        """Reloads when the folder has changed and then stood still, since its two files arrive one by one."""

        def keep_watching() -> None:
            seen = self._tried
            while True:
                time.sleep(seconds)
                try:
                    before = seen
                    seen = self._revision()
                except TcmError:
                    continue
                if seen == before != self._tried:
                    self.reload()

        threading.Thread(target=keep_watching, daemon=True, name="tcm-watcher").start()
