"""What a stage will do, worked out and checked without torch or Ray."""

import json
import zlib
from dataclasses import dataclass
from typing import Any

from tcm_ray.config.sections import STAGES, StageConfig
from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import TcmError, UnreachableError
from tcm_ray.evaluation import fit, records
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.models import model_folder
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import BackboneSpec
from tcm_ray.training import commits

FINISHED, SETTINGS = "finished.json", "config.yaml"
_SAMPLED_BYTES = 1 << 20


class Completion(Document):
    """finished.json: the stage has run to its end and its generator is final."""

    steps: int


def finished_steps(stage_folder: str) -> int | None:
    location = storage.join(stage_folder, FINISHED)
    return Completion.read(location).steps if storage.exists(location) else None


def previous_folder(config: StageConfig) -> str | None:
    index = STAGES.index(config.stage)
    return storage.join(config.run, STAGES[index - 1]) if index else None


def starting_model(config: StageConfig) -> str | None:
    previous = previous_folder(config)
    return config.init or (previous and storage.join(previous, records.GENERATOR))


@dataclass(frozen=True)
class Plan:
    config: StageConfig
    manifest: Manifest
    start: ModelInfo | None
    first_step: int
    first_gap: float
    info: ModelInfo  # of this stage's generators, but for their step, gap and score

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must share with this plan to be resumed."""
        model = starting_model(self.config)
        identity = self.config.mathematics() | {
            "data": self.manifest.fingerprint,
            "network": self.info.backbone.model_dump(),
            "starting model": model and _weights_mark(storage.join(model, model_folder.WEIGHTS)),
        }
        return json.loads(json.dumps(identity))

    def check_resumable(self) -> None:
        for checkpoint in commits.committed(self.config.folder):
            try:
                before = commits.read(checkpoint).identity
            except UnreachableError:
                raise
            except TcmError:  # the loop says so, and falls back
                continue
            now = self.identity()
            changes = [_change(name, was, now[name]) for name, was in before.items() if now.get(name, was) != was]
            if changes:
                raise TcmError(
                    f"{self.config.folder}: cannot be resumed, since {'; '.join(changes)}. "
                    "Use a new --run, or --restart to discard this stage"
                )
            return


def _change(name: str, was: Any, now: Any) -> str:
    return f"the {name} differs" if name in ("data", "network", "starting model") else f"{name} was {was}, not {now}"


def _weights_mark(location: str) -> int:
    """Trained weights differ everywhere, so a sample tells them apart without reading gigabytes."""
    return zlib.crc32(storage.read(location, max((storage.size(location) or 0) - _SAMPLED_BYTES, 0)))


def make_plan(config: StageConfig, manifest: Manifest, expected_start: ModelInfo | None = None) -> Plan:
    """`expected_start` describes a starting model that is yet to be trained."""
    model = starting_model(config)
    start = expected_start or (model_folder.read_info(model) if model else None)
    first_step, first_gap = 0, 1.0
    if start and model:
        _check_start(config, manifest, start, model)
        if not start.is_diffusion:
            first_step, first_gap = _carried_on(config, start, model)
        elif config.stage == "pretrain":
            first_step = start.step or 0
    classes = len(manifest.class_names) if config.conditional else 0
    spec = start.backbone if start else new_backbone(config, manifest.size, manifest.channels, classes)
    info = ModelInfo(
        stage=config.stage,
        backbone=spec,
        t_prime=config.t_prime if config.stage == "stage2" else None,
        mid_time=config.second_time,
        class_names=manifest.class_names if spec.classes else (),
        class_counts=manifest.class_counts if spec.classes else (),
        step=first_step,
        licence=start.licence if start else None,
        lineage=(
            *(start.lineage if start else ()),
            {"stage": config.stage, "data": manifest.fingerprint, "settings": config.mathematics()},
        ),
    )
    return Plan(config, manifest, start, first_step, first_gap, info)


def new_backbone(config: StageConfig, size: int, channels: int, classes: int) -> BackboneSpec:
    shape = {name: getattr(config, name) for name in ("width", "multipliers", "blocks", "attention", "head_channels")}
    shape |= {"kind": config.backbone, "size": size, "channels": channels, "classes": classes}
    return BackboneSpec.checked("the network does not fit the data", **shape)


def _check_start(config: StageConfig, manifest: Manifest, start: ModelInfo, model: str) -> None:
    fit.check_pixels(start, manifest, model)
    fit.check_classes(start, manifest, model)
    if (config.stage == "pretrain" or config.distill) and not start.is_diffusion:
        raise TcmError(f"{model}: is a {start.stage} model, but this needs a diffusion model")
    if config.stage == "stage1" and start.t_prime:
        raise TcmError(f"{model}: is truncated; stage1 starts from a diffusion or stage-1 model")
    if config.stage == "stage2" and start.is_diffusion:
        raise TcmError(f"{model}: is a diffusion model; run `tcm stage1` from it first")
    if config.stage == "stage2" and start.t_prime and config.t_prime <= start.t_prime:
        raise TcmError(f"{model}: is untrained below t′ = {start.t_prime:g}; a further stage needs a larger --t-prime")


def _carried_on(config: StageConfig, start: ModelInfo, model: str) -> tuple[int, float]:
    step = start.step if config.init_step is None else config.init_step
    if step is not None:
        return step, start.gap or 1.0
    if config.decay_from or config.average == "power":
        raise TcmError(f"{model}: does not say at which step it was taken, which the schedules need; pass --init-step")
    return 0, config.gap_min
