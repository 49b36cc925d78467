"""What the training loop may ask of a stage, and what it lends a stage's loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from tcm_ray.method.times import TimeRange

if TYPE_CHECKING:
    from torch import Tensor, nn

Sampler = Literal["heun", "consistency"]
OBJECTIVES: list[type[Objective]] = []


class Times(NamedTuple):
    """What an objective draws for each row, on the host."""

    t: np.ndarray
    r: np.ndarray  # the target's time
    weights: np.ndarray  # the row losses of the global batch, times these, add up to the loss
    boundary: np.ndarray  # rows whose loss is logged apart
    teacher: np.ndarray  # rows whose target is the frozen model's; a micro-batch has only one kind


class Rows(NamedTuple):
    """One micro-batch, on the device."""

    images: Tensor
    labels: Tensor
    noise: Tensor
    t: Tensor
    r: Tensor
    keys: Tensor  # int32 (N, 2), which fix the dropout masks

    def cut(self, part: slice) -> Rows:
        return Rows(*(tensor[part] for tensor in self))


class Networks(Protocol):
    """The calls that a loss can make. Precision, dropout and parallelism are taken care of."""

    auxiliary: nn.Module | None

    def predict(self, rows: Rows, x: Tensor) -> Tensor:
        """The student's f(x, t)."""

    def pair(self, rows: Rows, x: Tensor, earlier: Tensor, teacher: bool) -> list[Tensor]:
        """The student's f(x, t), and f(earlier, r) from the frozen model or the student, with the same dropout."""

    def guide(self, rows: Rows, x: Tensor) -> Tensor:
        """The frozen model's f(x, t), without dropout."""

    def c_out(self, t: Tensor) -> Tensor:
        """The scale of the student's backbone in its f."""


class Start(Protocol):
    """What is known of the model that a stage starts from."""

    @property
    def is_diffusion(self) -> bool: ...

    @property
    def t_prime(self) -> float | None: ...


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A stage as a value. Its fields are the settings that it uses, and are filled from the config by name."""

    stage: ClassVar[str]  # the name of its command, its section in a config file and its folder in a run
    title: ClassVar[str]
    follows: ClassVar[str | None] = None  # the stage whose generator it starts from
    switch: ClassVar[str | None] = None  # a setting that chooses it over the stage's usual objective
    seed_stream: ClassVar[int]  # goes into its random numbers, so it must never change
    sampler: ClassVar[Sampler]
    keeps_start: ClassVar[bool] = False  # whether its loss calls a frozen copy of the starting model
    passes: ClassVar[int]  # the work of a row, in forward passes

    batch: int

    def __init_subclass__(cls) -> None:
        if "stage" in vars(cls):
            OBJECTIVES.append(cls)

    @property
    def truncation(self) -> float | None:
        """The time below which its result is untrained."""
        return None

    def conflict(self) -> str | None:
        """What is wrong with its settings, where each is valid alone."""
        return None

    def refusal(self, start: Start) -> str | None:
        """Why it cannot start from this model."""
        return None

    def remedies(self) -> dict[str, float]:
        """Settings that make it more stable, apart from a lower rate."""
        return {}

    def gap(self, step: int, first_gap: float) -> float | None:
        """How far r lies below t at a step. `first_gap` is where the starting model left it."""
        return None

    def auxiliary(self) -> nn.Module | None:
        """Further parameters, which are trained and checkpointed with the student but are no part of the result."""
        return None

    def draw(self, uniform: np.ndarray, places: np.ndarray, gap: float | None, span: TimeRange) -> Times:
        """Some rows' times, from a uniform number and a place in the global batch for each."""
        raise NotImplementedError

    def loss(self, networks: Networks, rows: Rows, teacher: bool) -> Tensor:
        """Each row's loss, (N,)."""
        raise NotImplementedError

    def evenly(self, t: np.ndarray, r: np.ndarray) -> Times:
        """Rows that are all of one kind, so that the loss is their mean."""
        return Times(t, r, np.full(len(t), 1 / self.batch), np.zeros(len(t), bool), np.zeros(len(t), bool))
