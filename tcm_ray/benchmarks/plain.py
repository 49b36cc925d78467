"""The baseline: the paper's step written plainly.

Eager, NCHW, torch's dropout with its random state replayed, convolutions on doubled pixels, EDM2's weights normalised
in every pass, and in stage 2 both the teacher and the student over the whole batch for the target.
"""

import copy
import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tcm_ray.config.sections import StageConfig
from tcm_ray.method.losses import noised, per_row, pseudo_huber
from tcm_ray.models import building
from tcm_ray.models.backbone import Backbone
from tcm_ray.models.backbones import layers
from tcm_ray.models.blocks import BlockBackbone, Context
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.precision import EXACT, Exact
from tcm_ray.models.spec import BackboneSpec
from tcm_ray.models.stock import StockBackbone
from tcm_ray.training.draws import draw


def lively(spec: BackboneSpec, seed: int = 0) -> Backbone:
    """Random weights with which every layer matters. Fresh ones start with most of the network switched off."""
    network = building.fresh(spec, seed)
    random = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for layer in network.modules():
            if type(layer) is layers.Layer:
                torch.nn.init.xavier_uniform_(layer.weight, generator=random)
        for weight in network.parameters():
            if weight.ndim < 2:
                weight.add_(0.1 * torch.randn(weight.shape, generator=random) + (weight.ndim == 0))
    return network


def _plain_layer(layer: layers.Layer, x: Tensor, arithmetic: Exact = EXACT) -> Tensor:
    weight: Tensor = layer.weight
    if isinstance(layer, layers.UnitLayer):
        weight = layers.unit(weight.flatten(1), 1).view_as(weight) / math.sqrt(layer.fan_in)
    weight = weight.to(x.dtype)
    if weight.ndim == 2:
        return F.linear(x, weight, layer.bias)
    x = (layers.enlarge(x) if layer.enlarge else x).contiguous()
    return F.conv2d(x, weight, layer.bias, padding=weight.shape[-1] // 2)


class PlainNetwork(torch.nn.Module):
    """A copy of a backbone that is run plainly. A stock module is simply called."""

    def __init__(
        self, network: Backbone, dropout: float | None = 0, up_to: int | None = None, half: bool = False
    ) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self.dropout = dropout or 0
        self.up_to = up_to
        self.in_float16 = half
        for weight in self.network.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        for layer in self.network.modules():
            if isinstance(layer, layers.Layer):
                vars(layer)["forward"] = functools.partial(_plain_layer, layer)

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        if isinstance(self.network, StockBackbone):
            return self.network.module(x, noise_label, labels if self.network.spec.classes else None)
        assert isinstance(self.network, BlockBackbone)
        rate = self.dropout
        up_to = self.up_to or math.inf

        class PlainContext(Context):
            def drop(self, x: Tensor) -> Tensor:
                return F.dropout(x, rate if x.shape[-1] <= up_to else 0)

        embedding = self.network.embed(noise_label, labels)
        kept = list[Tensor]()
        if self.in_float16:  # every activation, as EDM2 is trained; autocast would keep its norms' results in float32
            x = x.half()
            embedding = embedding.half()
        for block in self.network.blocks():
            x = block(x, PlainContext(embedding, kept.pop() if block.takes_skip else None, None, EXACT))
            if block.keeps_skip:
                kept.append(x)
        return x.float()


class PlainStepper:
    """Makes a consistency stage's updates plainly."""

    def __init__(self, config: StageConfig, denoiser: Denoiser, device: torch.device, half: bool = False) -> None:
        self.config = config
        self.device = device
        self.preconditioner = denoiser.preconditioner.to(device)
        self.time_range = denoiser.time_range
        plain = functools.partial(PlainNetwork, denoiser.backbone, config.dropout, config.dropout_up_to, half)
        self.student = plain().to(device)
        self.teacher = plain().to(device) if config.objective.keeps_start else None
        self.average = [weight.detach().clone() for weight in self.student.parameters()]
        kind = torch.optim.RAdam if config.optimizer == "radam" else torch.optim.Adam
        self.optimizer = kind(self.student.parameters(), config.learning_rate, betas=(0.9, config.beta2))
        self.scaler = torch.amp.GradScaler(device.type, enabled=half)

    def _denoise(self, network: PlainNetwork, x: Tensor, t: Tensor, labels: Tensor, seed: int) -> Tensor:
        torch.manual_seed(seed)
        return self.preconditioner(functools.partial(network, labels=labels), x, t)

    def __call__(self, step: int, images: Tensor, labels: Tensor, noise: Tensor) -> float:
        config = self.config
        total = 0.0
        draws = draw(config.objective, config.seed, step, config.gap_min, self.time_range, np.arange(config.batch))
        drawn = [torch.from_numpy(a).to(self.device) for a in (draws.t, draws.r, draws.weights, draws.teacher)]
        pieces = (tensor.split(config.micro_batch or config.batch) for tensor in (images, labels, noise, *drawn))
        self.optimizer.zero_grad()
        for clean, classes, epsilon, t, r, weights, from_teacher in zip(*pieces, strict=True):
            prediction = self._denoise(self.student, noised(clean, epsilon, t), t, classes, step)
            with torch.no_grad():
                earlier = noised(clean, epsilon, r)
                target = self._denoise(self.student, earlier, r, classes, step)
                if self.teacher is not None:
                    target = torch.where(
                        per_row(from_teacher), self._denoise(self.teacher, earlier, r, classes, step), target
                    )
            scale = t - r if config.weighting == "gap" else self.preconditioner.c_out(t).square()
            loss = weights @ (pseudo_huber(prediction, target, config.huber_c) / scale)
            self.scaler.scale(loss).backward()
            total += loss.item()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        with torch.no_grad():
            for layer in self.student.network.unit_layers():
                layer.measure(renormalise=True)
            for average, weight in zip(self.average, self.student.parameters(), strict=True):
                average.lerp_(weight, 1e-4)
        return total
