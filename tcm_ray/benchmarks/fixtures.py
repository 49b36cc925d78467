"""Stand-ins for data and trained weights, where only the speed matters."""

import io
import tarfile

import numpy as np
from PIL import Image

from tcm_ray.config.config import Config
from tcm_ray.config.sections import StageConfig
from tcm_ray.data import prepare
from tcm_ray.data.pixels import Recipe
from tcm_ray.models.registry import UNET2D
from tcm_ray.models.spec import DiscreteSpec, RegisteredSpec
from tcm_ray.runtime.parallel import local_pool


def preset(name: str, stage: str) -> StageConfig:
    """A preset's settings for one stage."""
    return Config.from_preset(name).stage(stage)


def ddpm_cifar10() -> tuple[RegisteredSpec, DiscreteSpec]:
    """The shape and the schedule of google/ddpm-cifar10-32, which need no download."""
    arguments = {
        "block_out_channels": [128, 256, 256, 256],
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"],
        "attention_head_dim": None,
        "downsample_padding": 0,
    }
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    schedule = DiscreteSpec(prediction="epsilon", times=tuple(np.sqrt((1 - signal) / signal).tolist()))
    return RegisteredSpec.checked("", kind=UNET2D, size=32, channels=3, arguments=arguments), schedule


def photograph(random: np.random.Generator, width: int, height: int) -> bytes:
    """A JPEG with smooth shapes and grain, which compresses about as a photograph does."""
    coarse = random.integers(0, 256, (max(height // 40, 5), max(width // 40, 5), 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))
    file = io.BytesIO()
    Image.fromarray(smooth // 8 * 7 + random.integers(0, 16, (height, width, 1), np.uint8)).save(
        file, "JPEG", quality=90
    )
    return file.getvalue()


def photograph_archive(path: str, count: int, width: int, height: int) -> str:
    """Writes a tar of made-up JPEGs in ten classes."""
    random = np.random.default_rng(0)
    files = [photograph(random, width, height) for _ in range(min(count, 500 if width < 256 else 4))]
    with tarfile.open(path, "w") as archive:
        for index in range(count):
            member = tarfile.TarInfo(f"class{index % 10}/{index}.jpg")
            member.size = len(files[index % len(files)])
            archive.addfile(member, io.BytesIO(files[index % len(files)]))
    return path


def shards(scratch: str, source: str | None, count: int, size: int = 32) -> str:
    """Of the source, or of `count` made-up images."""
    source = source or photograph_archive(f"{scratch}/images.tar", count, size, size)
    with local_pool() as pool:
        prepare.prepare([source], f"{scratch}/shards", Recipe(size), pool, overwrite=True)
    return f"{scratch}/shards"
