"""Backbones by name."""

from collections.abc import Mapping

import torch

from tcm_ray.models.backbone import Backbone
from tcm_ray.models.backbones.ddpmpp import DDPMPlusPlus
from tcm_ray.models.backbones.edm2 import EDM2
from tcm_ray.models.backbones.mlp import MLP
from tcm_ray.models.spec import BackboneSpec

BACKBONES: dict[str, type[Backbone]] = {"ddpmpp": DDPMPlusPlus, "edm2": EDM2, "mlp": MLP}


def fresh(spec: BackboneSpec, seed: int) -> Backbone:
    return BACKBONES[spec.kind](spec).initialise(seed)


def outline(spec: BackboneSpec) -> Backbone:
    """The network with shapes but no memory."""
    with torch.device("meta"):
        return BACKBONES[spec.kind](spec)


def from_tensors(spec: BackboneSpec, tensors: Mapping[str, torch.Tensor], source: str) -> Backbone:
    return outline(spec).adopt(tensors, source)
