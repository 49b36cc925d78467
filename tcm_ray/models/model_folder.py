"""The generator folder, which stages, import, evaluation, export and serving all read or write."""

import os
import re
import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from tcm_ray.config.sections import Time
from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.method.objectives.base import Sampler
from tcm_ray.models.spec import AnyBackboneSpec, EDMSpec, PreconditionerSpec

if TYPE_CHECKING:
    import torch

    from tcm_ray.models.backbone import Backbone

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
HEUN_CALLS = 35
_SAMPLED_BYTES = 1 << 20


class ModelInfo(Document):
    """config.json."""

    CURRENT_VERSION = 2

    stage: str = Field(pattern=r"^[\w-]+$")
    sampler: Sampler = "consistency"
    backbone: AnyBackboneSpec
    t_prime: Time | None = None  # a truncated model is untrained below it
    mid_time: Time = 1.0
    class_names: tuple[str, ...] = ()
    class_counts: tuple[Annotated[int, Field(ge=0)], ...] = ()  # labels are drawn in this proportion; empty: evenly
    step: int | None = Field(default=None, ge=0)  # counted from the start of stage 1
    gap: float | None = Field(default=None, gt=0, lt=1)
    licence: str | None = None
    lineage: tuple[dict[str, Any], ...] = ()  # where the weights came from, oldest first
    score: dict[str, Any] | None = None
    preconditioner: PreconditionerSpec = EDMSpec()  # which is the only one of format 1

    @model_validator(mode="before")
    @classmethod
    def _name_the_sampler(cls, content: Any) -> Any:
        """Format 1 does not, and has one kind of diffusion model."""
        is_diffusion = isinstance(content, dict) and content.get("stage") == "pretrain"
        return {"sampler": "heun"} | content if is_diffusion else content

    @model_validator(mode="after")
    def _check(self) -> Self:
        classes = self.backbone.classes
        if len(self.class_names) != classes or len(self.class_counts) not in (0, classes):
            raise ValueError(f"the backbone has {classes} classes, but the class names or counts do not")
        if self.class_counts and not any(self.class_counts):
            raise ValueError("every class count is zero")
        if self.mid_time < (self.t_prime or 0):
            raise ValueError(f"mid_time {self.mid_time} is below t_prime {self.t_prime}, where the model is untrained")
        lowest, highest = self.preconditioner.time_range
        if self.mid_time > highest or (self.t_prime and not lowest < self.t_prime < highest):
            raise ValueError(f"t_prime and mid_time must lie within the model's times, {lowest:.3g} to {highest:.3g}")
        return self

    @property
    def is_diffusion(self) -> bool:
        return self.sampler == "heun"

    @property
    def usual_steps(self) -> int:
        return HEUN_CALLS if self.is_diffusion else 1


def holds_model(folder: str) -> bool:
    """Whether the folder has a model's config."""
    return storage.exists(storage.join(folder, CONFIG))


def sampled_checksum(location: str) -> int:
    """Tells files of weights apart without reading gigabytes, since trained weights differ everywhere."""
    return zlib.crc32(storage.read(location, max((storage.size(location) or 0) - _SAMPLED_BYTES, 0)))


def revision(folder: str) -> tuple[str, ...]:
    """Changes whenever either of a model's files does."""
    files = (storage.join(folder, name) for name in (CONFIG, WEIGHTS))
    return tuple(storage.revision(file) if storage.exists(file) else "" for file in files)


def read_info(folder: str) -> ModelInfo:
    """Reads a generator folder's config."""
    try:
        return ModelInfo.read(storage.join(folder, CONFIG))
    except TcmError as error:
        if storage.exists(storage.join(folder, "model_index.json")):
            raise TcmError(f"{folder}: is a diffusers pipeline; `tcm import` makes a generator folder of it") from error
        if not isinstance(error, MissingError):
            raise
        for inner in ("generator", "stage2/generator"):
            if holds_model(storage.join(folder, inner)):
                raise MissingError(f"{folder}: not a generator folder; did you mean {folder}/{inner}?") from error
        raise MissingError(f"{folder}: not a generator folder (it has no {CONFIG})") from error


def load(folder: str) -> tuple[ModelInfo, "Backbone"]:
    """Reads a generator folder, on to the CPU."""
    from tcm_ray.models import building

    info = read_info(folder)
    weights = storage.join(folder, WEIGHTS)
    return info, building.from_tensors(info.backbone, read_tensors(weights), weights)


def save(folder: str, info: ModelInfo, tensors: Mapping[str, "torch.Tensor"]) -> None:
    """Writes a generator folder. Neither file replaces an old one until both are whole, and the config goes last."""
    with storage.writing(storage.join(folder, CONFIG)) as config:
        Path(config).write_bytes(info.encoded())
        write_tensors(storage.join(folder, WEIGHTS), tensors)


def copy(source: str, destination: str) -> None:
    """Copies a generator folder, with the care of `save`."""
    with storage.writing(storage.join(destination, CONFIG)) as config:
        Path(config).write_bytes(storage.read(storage.join(source, CONFIG)))
        storage.copy(storage.join(source, WEIGHTS), storage.join(destination, WEIGHTS))


def move(source: str, destination: str) -> None:
    """Moves a generator folder within one run, which on a disk takes no more room."""
    if storage.is_remote(source):
        copy(source, destination)
    else:
        storage.remove(destination)
        os.makedirs(storage.parent(destination), exist_ok=True)
        shutil.move(source, destination)
    storage.remove(source)


def read_tensors(location: str) -> dict[str, "torch.Tensor"]:
    """Reads a safetensors file."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    with storage.reading(location) as path:
        try:
            # Copied out of the mapping, so that overwriting the file cannot change a loaded model.
            return {name: tensor.clone() for name, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise TcmError(f"{location}: damaged ({error})") from error


def write_tensors(location: str, tensors: Mapping[str, "torch.Tensor"]) -> None:
    """Writes a safetensors file, whole or not at all."""
    with storage.writing(location) as path:
        save_tensors(path, tensors)


def save_tensors(path: str, tensors: Mapping[str, "torch.Tensor"]) -> None:
    """Fills a local safetensors file. A failure is an `OSError`, as with any other file."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise
