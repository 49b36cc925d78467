"""diffusers' `UNet2DModel` as a backbone."""

import inspect
from typing import Any

from diffusers import UNet2DModel
from torch import Tensor, nn

ARGUMENTS = frozenset(inspect.signature(UNet2DModel.__init__).parameters) - {"self"}


class UNet2D(nn.Module):
    """The arguments are `UNet2DModel`'s. Channels of learnt variance, where it has them, are dropped."""

    channels_last = True

    def __init__(self, size: int, channels: int, classes: int, **arguments: Any) -> None:
        super().__init__()
        data = {"sample_size": size, "in_channels": channels, "num_class_embeds": classes or None}
        self.unet = UNet2DModel(**{"out_channels": channels} | arguments | data)

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        return self.unet(x, noise_label, labels).sample[:, : x.shape[1]]  # type: ignore[operator]
