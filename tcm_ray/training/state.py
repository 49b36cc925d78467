"""What an update changes: weights, Adam's moments and the averages. The last two may be sharded over the workers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tcm_ray.config.sections import StageConfig
from tcm_ray.method import schedules
from tcm_ray.models import building
from tcm_ray.models.backbone import Backbone
from tcm_ray.runtime import torch_internals
from tcm_ray.runtime.distributed import ProcessGroup

_EPSILON = 1e-8
_SCALE_GROWTH = 2 ** (1 / 2000)


def owners(sizes: Mapping[str, int], workers: int) -> dict[str, int]:
    """Each tensor, largest first, goes to the worker that has least."""
    loads = [0] * workers
    assigned = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        assigned[name] = loads.index(min(loads))
        loads[assigned[name]] += sizes[name]
    return assigned


class State:
    """Also trains an objective's `auxiliary` parameters, which are no part of a generator."""

    def __init__(
        self,
        config: StageConfig,
        network: Backbone,
        auxiliary: torch.nn.Module | None,
        group: ProcessGroup,
        sharded: bool,
        scaled: bool,
    ) -> None:
        self.config = config
        self.network = network
        self.group = group
        self.sharded = sharded and group.size > 1
        self.scaled = scaled
        self.weights = network.trainable() | (
            {} if auxiliary is None else dict(auxiliary.named_parameters("(auxiliary)"))
        )
        sizes = {name: weight.numel() for name, weight in self.weights.items()}
        self._owners = owners(sizes, group.size) if self.sharded else dict.fromkeys(sizes, group.rank)
        self.own = {name: weight for name, weight in self.weights.items() if self._owners[name] == group.rank}
        self._unit_layers = network.unit_layers()
        self._renormalise()
        self.averages = [{name: w.detach().clone() for name, w in self.own.items()} for _ in config.average_rates]
        self.loss_scale = torch.tensor(2.0**10 if scaled else 1.0, device=group.device)
        self.optimizer = torch.optim.Adam([{"params": list(self.own.values())}], betas=(0.9, config.beta2), fused=True)
        for weight in self.own.values():
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=group.device), **moments}

    def _renormalise(self) -> None:
        with torch.no_grad():
            for layer in self._unit_layers:
                layer.measure(renormalise=True)

    def learning_rate(self, step: int, total_step: int) -> float:
        """At a step of this stage, which is `total_step` from the start of the schedules."""
        config = self.config
        return schedules.learning_rate(total_step, config.rate_at(step), config.decay_from, config.warmup)

    @torch.no_grad()
    def update(self, step: int, total_step: int, keep_gradients: bool) -> Tensor:
        """Applies the gradients, unless they are not finite. Returns their norm; nothing here waits for the device.

        DDP's buckets and CUDA graphs need `keep_gradients`, which clears them where they are.
        """
        config = self.config
        for layer in self._unit_layers:
            layer.project_gradient()
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        overflowed = ~norm.isfinite()
        norm = norm / self.loss_scale
        factor, epsilon = (
            schedules.radam_as_adam(step, config.beta2, _EPSILON) if config.optimizer == "radam" else (1, _EPSILON)
        )
        self.optimizer.param_groups[0].update(lr=self.learning_rate(step, total_step) * factor, eps=epsilon)
        torch_internals.skip_if(self.optimizer, overflowed, self.loss_scale if self.scaled else None)
        self.optimizer.step()
        if self.scaled:
            self.loss_scale.mul_(torch.where(overflowed, 0.5, _SCALE_GROWTH))
        self._share(self.weights)
        self._renormalise()
        for average, rate in zip(self.averages, config.average_rates, strict=True):
            decay = schedules.power_average_decay(total_step, rate) if config.average == "power" else rate
            if self.own:
                torch_internals.lerp_each(list(average.values()), list(self.own.values()), 1 - decay)
        if keep_gradients:
            torch_internals.zero_each(gradients)
        else:
            for weight in self.weights.values():
                weight.grad = None
        return norm

    def _share(self, tensors: Mapping[str, Tensor]) -> None:
        """Each owner's tensors, to everyone."""
        if self.sharded:
            flat = {name: tensor.detach().as_strided([tensor.numel()], [1]) for name, tensor in tensors.items()}
            sending: list[Any] = [dist.broadcast(flat[name], self._owners[name], async_op=True) for name in flat]
            for work in sending:
                work.wait()

    def averaged_network(self, index: int) -> Backbone:
        """A copy of the network with one of the averages as its weights. Every worker calls this."""
        average = self.averages[index]
        tensors = {
            name: average[name].clone() if name in average else torch.empty_like(w) for name, w in self.weights.items()
        }
        self._share(tensors)
        averaged = {name: tensors.get(name, own) for name, own in self.network.tensors().items()}
        return building.from_tensors(self.network.spec, averaged, "the weight average")

    def named(self, weights: Iterable[str]) -> dict[str, dict[str, Tensor]]:
        """The live tensors under their names in a checkpoint: these weights, and this worker's share of the rest."""
        rest = {}
        for name, weight in self.own.items():
            rest.update({f"{moment}/{name}": tensor for moment, tensor in self.optimizer.state[weight].items()})
            rest.update({f"average{index}/{name}": average[name] for index, average in enumerate(self.averages)})
        return {"weights": {f"weight/{name}": self.weights[name].detach() for name in weights}, "optimizer": rest}
