"""What a stage will do, worked out and checked without torch or Ray."""

import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

from tcm_ray.config import values
from tcm_ray.config.sections import Settings, StageConfig
from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import fit, weights
from tcm_ray.io import storage
from tcm_ray.models import model_folder, registry
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import (
    BUILT_IN,
    PAPERS_SIGMA_DATA,
    AnyBackboneSpec,
    BackboneSpec,
    BuiltInSpec,
    EDMSpec,
    RegisteredSpec,
)
from tcm_ray.training import commits, run_folder
from tcm_ray.training.commits import Commit

SHAPE_SETTINGS = ("width", "multipliers", "blocks", "attention", "head_channels")
_LEAST_SIGMA_DATA = 0.05  # of flat grey images
_CHANGEABLE = ("learning_rate", "earlier_rates", "eval_samples")
_INPUTS = ("data", "network", "preconditioner", "starting model", "feature weights")


@dataclass(frozen=True)
class Plan:
    """A stage, with all that it is made from."""

    config: StageConfig
    manifest: Manifest
    model: str | None  # where the starting model is
    start: ModelInfo | None
    first_step: int
    first_gap: float
    info: ModelInfo  # of this stage's generators, but for their step, gap and score
    resumes: Commit | None

    def identity(self) -> dict[str, Any]:
        """What a checkpoint is made from."""
        config = self.config
        features = weights.tensor_file(config.features, config.feature_weights)
        model = self.model and storage.join(self.model, model_folder.WEIGHTS)
        identity = config.mathematics() | {
            "data": self.manifest.fingerprint,
            "network": self.info.backbone.model_dump(),
            "preconditioner": self.info.preconditioner.model_dump(),
            "starting model": model and model_folder.sampled_checksum(model),
            "feature weights": features and model_folder.sampled_checksum(features),
        }
        return json.loads(json.dumps(identity))

    def check_resumable(self) -> None:
        """Refuses to go on from a checkpoint that was made from anything else."""
        if not self.resumes:
            return
        now = self.identity()
        before = {name: was for name, was in self.resumes.identity.items() if name not in _CHANGEABLE}
        changes = [_change(name, was, now[name]) for name, was in before.items() if now.get(name, was) != was]
        if changes:
            raise TcmError(
                f"{self.config.folder}: cannot be resumed, since {'; '.join(changes)}. Use a new --run, or "
                f"`tcm {self.config.stage} --restart` to discard this stage"
            )


def _change(name: str, was: Any, now: Any) -> str:
    verb = "differ" if name.endswith("s") else "differs"
    return f"the {name} {verb}" if name in _INPUTS else f"{name} was {was}, not {now}"


def make_plan(
    config: StageConfig,
    manifest: Manifest,
    start: ModelInfo | None = None,
    model: str | None = None,
    afresh: bool = False,
) -> Plan:
    """`start` describes a starting model that is yet to be trained, and `model` is one that is not yet in its place.

    With `afresh`, whatever the stage has trained so far does not count.
    """
    model = model or run_folder.start_of(config)
    name = config.init or model or ""
    start = start or (model_folder.read_info(model) if model else None)
    resumes = None if afresh else commits.newest(config.folder)
    objective = config.objective
    first_step = 0
    first_gap = 1.0
    if start:
        _check_start(config, manifest, start, name, resumes is not None)
        first_step, first_gap = _carried_on(config, start, name)
    classes = len(manifest.class_names) if config.conditional else 0
    spec = start.backbone if start else new_backbone(config, manifest.size, manifest.channels, classes)
    preconditioner = start.preconditioner if start else EDMSpec(sigma_data=_sigma_data(config, manifest, resumes))
    config = values.changed(config, **_settled(config, spec, preconditioner), **_rates(config, resumes))
    info = ModelInfo.checked(
        config.stage,
        stage=config.stage,
        sampler=objective.sampler,
        backbone=spec,
        preconditioner=preconditioner.for_consistency() if objective.sampler == "consistency" else preconditioner,
        t_prime=objective.truncation,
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
    return Plan(config, manifest, model, start, first_step, first_gap, info, resumes)


def new_backbone(config: StageConfig, size: int, channels: int, classes: int) -> AnyBackboneSpec:
    """The network that the settings describe, for data of this kind."""
    data = {"kind": config.backbone, "size": size, "channels": channels, "classes": classes}
    if config.backbone in BUILT_IN:
        return BuiltInSpec.checked("the network does not fit the data", **data, **config.values(SHAPE_SETTINGS))
    registry.check(config.backbone)
    return RegisteredSpec.checked("the network", **data, arguments=json.loads(config.backbone_arguments))


def model_settings(spec: BackboneSpec, preconditioner: object) -> Settings:
    """The settings that describe a model. Those that do not apply to it are left out."""
    described: Settings = {"backbone": spec.kind, "backbone_arguments": "{}"}
    if isinstance(spec, RegisteredSpec):
        described["backbone_arguments"] = json.dumps(spec.arguments, sort_keys=True)
    else:
        described |= {name: getattr(spec, name) for name in SHAPE_SETTINGS}
    return described | ({"sigma_data": preconditioner.sigma_data} if isinstance(preconditioner, EDMSpec) else {})


def _settled(config: StageConfig, spec: BackboneSpec, preconditioner: object) -> Settings:
    """What the run records, so that it never names a setting which had no effect."""
    settled = {"sigma_data": None} | model_settings(spec, preconditioner)
    if config.sigma_data is None:  # so that other data is measured again
        del settled["sigma_data"]
    return settled | ({"dropout": config.dropout or 0.0} if isinstance(spec, BuiltInSpec) else {})


def _sigma_data(config: StageConfig, manifest: Manifest, resumes: Commit | None) -> float:
    """The root mean square, and not the deviation, since pixels are not centred before the network sees them."""
    if config.sigma_data:
        return config.sigma_data
    if resumes:  # format 1 had the paper's, and does not say so
        return resumes.identity.get("preconditioner", {}).get("sigma_data", PAPERS_SIGMA_DATA)
    mean = sum(manifest.channel_means) / manifest.channels
    return round(max(math.hypot(manifest.deviation, mean), _LEAST_SIGMA_DATA), 3)


def _rates(config: StageConfig, resumes: Commit | None) -> Settings:
    """The rates that the checkpoint's steps were taken at, and then those of the config."""
    if not resumes:
        return {}
    taken = [*map(tuple, resumes.identity.get("earlier_rates", ())), (math.inf, resumes.identity["learning_rate"])]
    past = [(until, rate) for until, rate in taken if until < resumes.step]
    past.append((resumes.step, next(rate for until, rate in taken if until >= resumes.step)))
    spans = [*past, *(span for span in config.earlier_rates if span[0] > resumes.step), (0, config.learning_rate)]
    merged = [span for span, following in itertools.pairwise(spans) if span[1] != following[1]]
    return {"earlier_rates": tuple(merged)}


def _check_start(config: StageConfig, manifest: Manifest, start: ModelInfo, model: str, has_begun: bool) -> None:
    registry.check(start.backbone.kind)
    fit.check_pixels(start, manifest, model)
    fit.check_classes(start, manifest, model)
    if refusal := config.objective.refusal(start):
        raise TcmError(f"{model}: {refusal}")
    if not (config.fine_tune or has_begun):  # a checkpoint's own record is checked instead
        fit.check_same_data(start, manifest, model)


def _carried_on(config: StageConfig, start: ModelInfo, model: str) -> tuple[int, float]:
    """The step and the gap at which the schedules go on. They begin anew where diffusion turns into consistency."""
    step = start.step if config.init_step is None else config.init_step
    if start.sampler != config.objective.sampler:
        return 0, 1.0
    if start.is_diffusion:
        return step or 0, 1.0
    if step is not None:
        return step, start.gap or 1.0
    if config.decay_from or config.average == "power":
        raise TcmError(f"{model}: does not say at which step it was taken, which the schedules need; pass --init-step")
    return 0, config.gap_min
