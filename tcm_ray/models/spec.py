"""What determines a model's tensors and their use. Light to import, so that a config can be checked without torch."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Discriminator, Field, JsonValue, Tag, model_validator

from tcm_ray.io.documents import Record
from tcm_ray.method.times import T_MAX, T_MIN, TimeRange

BuiltInName = Literal["ddpmpp", "edm2", "mlp"]
BUILT_IN: tuple[str, ...] = get_args(BuiltInName)
BACKBONE_NAME = r"^[A-Za-z0-9][\w.-]{0,79}$"
PAPERS_SIGMA_DATA = 0.5
_IDENTITY_BELOW = 0.1


class BackboneSpec(Record):
    """A backbone's name, and the data that it is for."""

    kind: str = Field(pattern=BACKBONE_NAME)
    size: int = Field(ge=1, le=1024)
    channels: int = Field(ge=1, le=4)
    classes: int = Field(default=0, ge=0, le=100_000)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size


class RegisteredSpec(BackboneSpec):
    """A module that a registered builder makes."""

    arguments: dict[str, JsonValue] = Field(default_factory=dict)


class BuiltInSpec(BackboneSpec):
    """One of the package's own backbones."""

    kind: BuiltInName
    width: int = Field(ge=4, le=8192)
    multipliers: tuple[Annotated[int, Field(ge=1, le=32)], ...] = Field(default=(1,), min_length=1, max_length=10)
    blocks: int = Field(ge=1, le=64)
    attention: tuple[int, ...] = ()
    head_channels: int = Field(default=64, ge=1)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        halvings = len(self.multipliers) - 1
        if self.kind != "mlp" and self.size % 2**halvings:
            raise ValueError(f"{self.size}×{self.size} images cannot be halved {halvings} times; use fewer multipliers")
        if self.kind == "ddpmpp":
            self._check_groups()
        if self.kind == "edm2":
            for level, multiplier in enumerate(self.multipliers):
                attends = level == halvings or self.size >> level in self.attention
                if attends and self.width * multiplier % self.head_channels:
                    raise ValueError(f"{self.width * multiplier} channels do not make heads of {self.head_channels}")
        return self

    def _check_groups(self) -> None:
        levels = [self.width, *(self.width * multiplier for multiplier in self.multipliers)]
        joined = [a + b for a, b in zip(levels[1:] + levels[1:], levels[1:] + levels[:-1], strict=True)]
        for channels in levels + joined:
            if channels % 4 or channels % min(32, channels // 4):
                raise ValueError(f"a width of {self.width} does not divide into norm groups; use a multiple of 32")


def _family(spec: Any) -> str:
    kind = spec.get("kind") if isinstance(spec, dict) else getattr(spec, "kind", None)
    return "built-in" if kind in BUILT_IN else "registered"


AnyBackboneSpec = Annotated[
    Annotated[BuiltInSpec, Tag("built-in")] | Annotated[RegisteredSpec, Tag("registered")], Discriminator(_family)
]


class EDMSpec(Record):
    """EDM's preconditioner."""

    kind: Literal["edm"] = "edm"
    sigma_data: float = Field(default=PAPERS_SIGMA_DATA, gt=0)

    @property
    def time_range(self) -> TimeRange:
        return TimeRange()

    def for_consistency(self) -> Self:
        """A preconditioner like this one whose f(x, t) nears x as t nears zero."""
        return self


class DiscreteSpec(Record):
    """The preconditioner of a network that was trained on a discrete schedule."""

    kind: Literal["discrete"] = "discrete"
    prediction: Literal["epsilon", "v_prediction", "sample"]
    identity_below: float = Field(default=0, ge=0)
    times: tuple[Annotated[float, Field(gt=0)], ...] = Field(min_length=2, max_length=100_000)  # of each step

    @model_validator(mode="after")
    def _check_times(self) -> Self:
        if any(later <= earlier for earlier, later in pairwise(self.times)):
            raise ValueError("the schedule's noise does not rise at every step")
        return self

    @property
    def time_range(self) -> TimeRange:
        """The schedule's, within EDM's: data has drowned by then, and an error in ε grows with t."""
        return TimeRange(max(self.times[0], T_MIN), min(self.times[-1], T_MAX))

    def for_consistency(self) -> Self:
        """A preconditioner like this one whose f(x, t) nears x as t nears zero."""
        return self.changed(identity_below=_IDENTITY_BELOW) if self.prediction == "sample" else self


PreconditionerSpec = Annotated[EDMSpec | DiscreteSpec, Field(discriminator="kind")]
