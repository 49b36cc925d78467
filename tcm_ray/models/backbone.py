"""What training and sampling need of a backbone, whether it is one of ours or any other module."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError
from tcm_ray.models.backbones.layers import UnitLayer
from tcm_ray.models.dropout import Dropout, ElementCodes
from tcm_ray.models.spec import BackboneSpec

RunBlock = Callable[..., list[Tensor]]  # `blocks.run_block`, compiled or checkpointed


class Pass(NamedTuple):
    """One call of F."""

    network: "Backbone"
    x: Tensor
    noise_label: Tensor


class Footprint(NamedTuple):
    """What one row costs, in floats."""

    kept: int  # for the backward pass, with the target's pass beside it
    layer: int  # in the output of one of the larger layers


class Backbone(nn.Module):
    """F(x, noise label, labels)."""

    has_blocks = False  # compiling, recomputing and CUDA graphs need them

    def __init__(self, spec: BackboneSpec) -> None:
        super().__init__()
        self.spec = spec
        self.codes = ElementCodes()

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None, precision: str = "float32") -> Tensor:
        return self.paired_forward([Pass(self, x, noise_label)], labels, None, precision)[0]

    def paired_forward(
        self,
        passes: Sequence[Pass],
        labels: Tensor | None,
        dropout: Dropout | None,
        precision: str,
        run_block: RunBlock | None = None,
    ) -> list[Tensor]:
        """F for this backbone's pass and perhaps a second, which shares its masks and rounding but has no gradient."""
        raise NotImplementedError

    def footprint(self, recompute: bool = False) -> Footprint:
        raise NotImplementedError

    def is_wide(self) -> bool:
        """Whether bfloat16 saves a CPU more than converting to it costs."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Tensor]:
        """What a generator folder stores."""
        return self.state_dict()

    def trainable(self) -> dict[str, Tensor]:
        """Those of `tensors` that the optimizer changes."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def adopt(self, tensors: Mapping[str, Tensor], source: str) -> Self:
        """Takes exactly these tensors as its own: a missing, extra or misshapen one is an error."""
        wanted = self.tensors()
        faults = [f"{name} is missing" for name in wanted if name not in tensors]
        for name, tensor in tensors.items():
            if name not in wanted:
                faults.append(f"{name} is not expected")
            elif tensor.shape != wanted[name].shape:
                faults.append(f"{name} has shape {list(tensor.shape)}, not {list(wanted[name].shape)}")
            elif self._must_be_finite(wanted[name]) and not _is_finite(tensor):
                faults.append(f"{name} does not hold finite floats")
        if faults:
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise TcmError(f"{source}: does not fit a {self.spec.kind} network: {faults[0]}{more}")
        self._take(tensors)
        return self

    def _must_be_finite(self, own: Tensor) -> bool:
        return True

    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        raise NotImplementedError

    def unit_layers(self) -> list[UnitLayer]:
        """The layers whose weights are normalised after each update."""
        return []

    @torch.no_grad()
    def weights_changed(self) -> None:
        """To be called after any change to the weights."""
        for layer in self.unit_layers():
            layer.measure(renormalise=False)

    def fold(self, dtype: torch.dtype | None = None) -> Self:
        """Does once what every pass would repeat. The backbone can then only be run."""
        return self.requires_grad_(False)


def _is_finite(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and (not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all()))
