"""From specs to networks."""

from collections.abc import Mapping

import torch

from tcm_ray.method.preconditioners import EDM, Discrete, Preconditioner
from tcm_ray.models.backbone import Backbone
from tcm_ray.models.backbones.ddpmpp import DDPMPlusPlus
from tcm_ray.models.backbones.edm2 import EDM2
from tcm_ray.models.backbones.mlp import MLP
from tcm_ray.models.blocks import BlockBackbone
from tcm_ray.models.spec import BackboneSpec, BuiltInSpec, EDMSpec, PreconditionerSpec, RegisteredSpec
from tcm_ray.models.stock import StockBackbone

_BUILT_IN: dict[str, type[BlockBackbone]] = {"ddpmpp": DDPMPlusPlus, "edm2": EDM2, "mlp": MLP}


def fresh(spec: BackboneSpec, seed: int) -> Backbone:
    """An untrained backbone, the same for the same seed."""
    if isinstance(spec, BuiltInSpec):
        with torch.device("cpu"):
            return _BUILT_IN[spec.kind](spec).initialise(seed)
    assert isinstance(spec, RegisteredSpec)
    return StockBackbone(spec, seed)


def outline(spec: BackboneSpec) -> Backbone:
    """A backbone whose weights mean nothing. One of our own takes no memory."""
    if isinstance(spec, BuiltInSpec):
        with torch.device("meta"):
            return _BUILT_IN[spec.kind](spec)
    return fresh(spec, 0)


def from_tensors(spec: BackboneSpec, tensors: Mapping[str, torch.Tensor], source: str) -> Backbone:
    """A backbone that has exactly these tensors. `source` names them in an error."""
    return outline(spec).adopt(tensors, source)


def copy_of(backbone: Backbone) -> Backbone:
    """Built again, since not every module survives `copy.deepcopy`."""
    return from_tensors(backbone.spec, {name: t.detach().clone() for name, t in backbone.tensors().items()}, "a copy")


def preconditioner(spec: PreconditionerSpec) -> Preconditioner:
    """The scalings that a model's config describes."""
    if isinstance(spec, EDMSpec):
        return EDM(spec.sigma_data)
    return Discrete(spec.prediction, spec.times, spec.identity_below)
