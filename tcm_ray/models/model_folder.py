"""The generator folder, which stages, import, evaluation, export and serving all read or write."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from tcm_ray.config.sections import T_MAX, StageName, Time
from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.models.spec import BackboneSpec

if TYPE_CHECKING:
    import torch

    from tcm_ray.models.backbone import Backbone

CONFIG, WEIGHTS = "config.json", "model.safetensors"
HEUN_CALLS = 35


class ModelInfo(Document):
    """config.json."""

    stage: StageName
    backbone: BackboneSpec
    t_prime: Time | None = None  # a truncated model is untrained below it
    mid_time: Time = 1.0
    class_names: tuple[str, ...] = ()
    class_counts: tuple[Annotated[int, Field(ge=0)], ...] = ()  # labels are drawn in this proportion; empty: evenly
    step: int | None = Field(default=None, ge=0)  # counted from the start of stage 1
    gap: float | None = Field(default=None, gt=0, lt=1)
    licence: str | None = None
    lineage: tuple[dict[str, Any], ...] = ()  # where the weights came from, oldest first
    score: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        classes = self.backbone.classes
        if len(self.class_names) != classes or len(self.class_counts) not in (0, classes):
            raise ValueError(f"the backbone has {classes} classes, but the class names or counts do not")
        if self.class_counts and not any(self.class_counts):
            raise ValueError("every class count is zero")
        if (self.stage == "stage2") != (self.t_prime is not None):
            raise ValueError("a stage-2 model, and no other, has a t_prime")
        if not (self.t_prime or 0) <= self.mid_time <= T_MAX:
            raise ValueError(f"mid_time {self.mid_time} is below t_prime {self.t_prime}, where the model is untrained")
        return self

    @property
    def is_diffusion(self) -> bool:
        return self.stage == "pretrain"

    @property
    def usual_steps(self) -> int:
        return HEUN_CALLS if self.is_diffusion else 1


def read_info(folder: str) -> ModelInfo:
    try:
        return ModelInfo.read(storage.join(folder, CONFIG))
    except MissingError as error:
        for inner in ("generator", "stage2/generator"):
            if storage.exists(storage.join(folder, inner, CONFIG)):
                raise MissingError(f"{folder}: not a generator folder; did you mean {folder}/{inner}?") from error
        raise MissingError(f"{folder}: not a generator folder (it has no {CONFIG})") from error


def load(folder: str) -> tuple[ModelInfo, "Backbone"]:
    from tcm_ray.models import registry

    info, weights = read_info(folder), storage.join(folder, WEIGHTS)
    return info, registry.from_tensors(info.backbone, read_tensors(weights), weights)


def save(folder: str, info: ModelInfo, tensors: Mapping[str, "torch.Tensor"]) -> None:
    """The config goes last, so a folder that has one has weights."""
    write_tensors(storage.join(folder, WEIGHTS), tensors)
    info.write(storage.join(folder, CONFIG))


def copy(source: str, destination: str) -> None:
    for name in (WEIGHTS, CONFIG):
        storage.copy(storage.join(source, name), storage.join(destination, name))


def read_tensors(location: str) -> dict[str, "torch.Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    with storage.reading(location) as path:
        try:
            # Copied out of the mapping, so that overwriting the file cannot change a loaded model.
            return {name: tensor.clone() for name, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise TcmError(f"{location}: damaged ({error})") from error


def write_tensors(location: str, tensors: Mapping[str, "torch.Tensor"]) -> None:
    from safetensors.torch import save_file

    with storage.writing(location) as path:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
