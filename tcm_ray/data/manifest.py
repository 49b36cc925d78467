"""manifest.json: what a folder of shards holds. It is written last, so its presence means the shards are whole."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from tcm_ray.errors import MissingError
from tcm_ray.io import storage
from tcm_ray.io.documents import Document, Record, write_json

NAME = "manifest.json"
INDEX = "index.bin"
UNFINISHED = "unfinished"  # marks a folder that `prepare` is writing


class Shard(Record):
    """One of our own shards, in the manifest's folder."""

    name: str = Field(pattern=r"^[\w-]+\.tar$")
    bytes: int
    samples: int
    block_ends: tuple[int, ...]  # byte offsets
    block_checksums: tuple[int, ...]  # CRC-32


class IndexedShard(Record):
    """Someone else's shard, which is read where it lies."""

    location: str
    bytes: int


class Index(Record):
    """What index.bin refers to, and how its samples become pixels."""

    shards: tuple[IndexedShard, ...]
    exact: bool
    replaced: int  # unreadable samples, in whose places their neighbours stand


class Manifest(Document):
    """A data set: its statistics, and either its own shards or an index of others'."""

    CURRENT_VERSION: ClassVar[int] = 2  # adds `levels` and `index`; a manifest with neither is written as version 1

    count: int = Field(ge=1)
    size: int = Field(ge=1)
    channels: int = Field(ge=1)
    class_names: tuple[str, ...]
    class_counts: tuple[int, ...]
    channel_means: tuple[float, ...]  # of pixels in −1..1
    deviation: float  # over all pixels
    spread: float  # root mean variance of a pixel across images
    fingerprint: str  # of the pixels and labels, in order
    block_samples: int = Field(ge=1)
    shards: tuple[Shard, ...]
    levels: tuple[float, float] | None = None  # the values of deeper images that became black and white
    index: Index | None = None

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.index:
            return self
        blocks = {sum(len(getattr(s, part)) for s in self.shards) for part in ("block_ends", "block_checksums")}
        if sum(shard.samples for shard in self.shards) != self.count or blocks != {self.block_count}:
            raise ValueError(f"its shards do not add up to {self.count} samples")
        return self

    def write(self, location: str) -> None:
        version = self.CURRENT_VERSION if self.levels or self.index else 1
        write_json(location, self.model_dump(mode="json", exclude_none=True) | {"format_version": version})

    @property
    def block_count(self) -> int:
        return -(-self.count // self.block_samples)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels


def holds_shards(folder: str) -> bool:
    """Other tools write a manifest.json too; ours lists blocks."""
    location = storage.join(folder, NAME)
    if storage.exists(location):
        return b'"block_samples"' in storage.read(location, length=64 << 20)
    return storage.exists(storage.join(folder, UNFINISHED))


def read(folder: str) -> Manifest:
    """Reads the manifest in a folder of shards."""
    try:
        return Manifest.read(storage.join(folder, NAME))
    except MissingError as error:
        interrupted = storage.exists(storage.join(folder, UNFINISHED))
        cause = "its `tcm prepare` did not finish; run that again" if interrupted else "make some with `tcm prepare`"
        raise MissingError(f"{folder}: holds no shards; {cause}") from error
