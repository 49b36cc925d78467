"""f(x, t) = c_skip·x + c_out·F(c_in·x, noise label). Images are (N, C, H, W) and times (N,)."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from tcm_ray.method.losses import per_row


class Preconditioner(nn.Module):
    """Turns a backbone F into a denoiser f, by scalings and a noise label that depend on t."""

    def c_in(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def c_skip(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def c_out(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def noise_label(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def inputs(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """What F is called with."""
        return per_row(self.c_in(t)) * x, self.noise_label(t)

    def denoised(self, x: Tensor, t: Tensor, backbone_output: Tensor) -> Tensor:
        """f, from what F gave."""
        return per_row(self.c_skip(t)) * x + per_row(self.c_out(t)) * backbone_output

    def forward(self, backbone: Callable[[Tensor, Tensor], Tensor], x: Tensor, t: Tensor) -> Tensor:
        return self.denoised(x, t, backbone(*self.inputs(x, t)))


class EDM(Preconditioner):
    """The scalings of Karras et al., which give F's input and target unit size for data of size σ_data."""

    def __init__(self, sigma_data: float) -> None:
        super().__init__()
        self.sigma_data = sigma_data

    def c_in(self, t: Tensor) -> Tensor:
        return (t.square() + self.sigma_data**2).rsqrt()

    def c_skip(self, t: Tensor) -> Tensor:
        return self.sigma_data**2 / (t.square() + self.sigma_data**2)

    def c_out(self, t: Tensor) -> Tensor:
        return t * self.sigma_data * self.c_in(t)

    def noise_label(self, t: Tensor) -> Tensor:
        return t.log() / 4


class Discrete(Preconditioner):
    """A network that predicts ε, v or x₀ on a discrete schedule, whose step k has the time √((1 − ᾱ_k)/ᾱ_k).

    A consistency model must return its input as t nears zero. With ε and v it does. With x₀ it does only if
    `identity_below` is positive, which is the time at which f is half x and half F.
    """

    log_times: Tensor

    def __init__(
        self, prediction: Literal["epsilon", "v_prediction", "sample"], times: Sequence[float], identity_below: float
    ) -> None:
        super().__init__()
        self.prediction = prediction
        self.identity_below = identity_below
        self.register_buffer("log_times", torch.tensor(times, dtype=torch.float64).log().float())

    def c_in(self, t: Tensor) -> Tensor:
        return (t.square() + 1).rsqrt()

    def c_skip(self, t: Tensor) -> Tensor:
        if self.prediction == "epsilon":
            return torch.ones_like(t)
        scale = 1 if self.prediction == "v_prediction" else self.identity_below
        return scale**2 / (t.square() + scale**2)

    def c_out(self, t: Tensor) -> Tensor:
        if self.prediction == "sample":
            return t.square() / (t.square() + self.identity_below**2)
        return -t if self.prediction == "epsilon" else -t * self.c_in(t)

    def noise_label(self, t: Tensor) -> Tensor:
        """The fractional k, linear in ln t between steps: the sum of how much of each step lies below t."""
        starts = self.log_times[:-1]
        return ((t.log()[:, None] - starts) / (self.log_times[1:] - starts)).clamp(0, 1).sum(1)


def from_pixels(pixels: Tensor) -> Tensor:
    """uint8 (N, H, W, C) to images in −1..1."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    """Images in −1..1 to uint8 (N, H, W, C)."""
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
