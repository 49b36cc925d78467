"""What determines a backbone's tensors. Light to import, so that a config can be checked without torch."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tcm_ray.config.sections import BackboneName
from tcm_ray.io.documents import Record


class BackboneSpec(Record):
    kind: BackboneName
    size: int = Field(ge=1, le=1024)
    channels: int = Field(ge=1, le=4)
    classes: int = Field(default=0, ge=0, le=100_000)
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

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.channels, self.size, self.size
