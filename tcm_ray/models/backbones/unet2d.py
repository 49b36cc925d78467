"""diffusers' `UNet2DModel` as a backbone."""

import inspect
from typing import Any

import torch.nn.functional as F
from diffusers import UNet2DModel
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from tcm_ray.models.backbones import layers

ARGUMENTS = frozenset(inspect.signature(UNet2DModel.__init__).parameters) - {"self"}


class _Upsample(nn.Module):
    """`Upsample2D` without its branch on the batch size, which an exported program could not have."""

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        return self.conv(F.interpolate(x, size) if size else layers.enlarge(x))


class UNet2D(nn.Module):
    """The arguments are `UNet2DModel`'s. Channels of learnt variance, where it has them, are dropped."""

    channels_last = True

    def __init__(self, size: int, channels: int, classes: int, **arguments: Any) -> None:
        super().__init__()
        data = {"sample_size": size, "in_channels": channels, "num_class_embeds": classes or None}
        self.unet = UNet2DModel(**{"out_channels": channels} | arguments | data)
        for block in self.unet.up_blocks:  # type: ignore[attr-defined]
            for index, layer in enumerate(getattr(block, "upsamplers", None) or ()):
                if type(layer) is Upsample2D and layer.use_conv and layer.conv:
                    block.upsamplers[index] = _Upsample(layer.conv)

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        return self.unet(x, noise_label, labels).sample[:, : x.shape[1]]  # type: ignore[operator]
