"""`tcm sample`."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import tyro

from tcm_ray.cli.parsing import parse
from tcm_ray.config.sections import SamplingPrecision
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import progress, show
from tcm_ray.models import model_folder

if TYPE_CHECKING:
    import numpy as np

MAX_IMAGES = 10_000_000
MAX_GRID_IMAGES = 4096


@dataclass(frozen=True)
class SampleOptions:
    """Draws images from a generator."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A generator folder."""
    seeds: str = "0-63"
    """Numbers and ranges, such as 0-63 or 1,5,10-12."""
    steps: int | None = None
    """Network calls for each image. By default 1, or 35 for a diffusion model."""
    label: str | None = None
    """A class name or number. By default each seed picks one."""
    out: str = "grid.png"
    """A .png grid, an .npz file with arr_0, or a folder for one PNG a seed."""
    precision: SamplingPrecision = "float32"
    """The others are faster on hardware that has them, and may move a pixel by a few grey levels."""
    compile: bool = False
    """Compile the network first, which pays for long jobs only."""
    overwrite: bool = False
    """Replace a folder's numbered PNG files even where this command did not draw them with this model."""


def parse_seeds(text: str) -> list[range]:
    """Reads numbers and ranges such as 1,5,10-12."""
    ranges = []
    for part in re.sub(r"\s*[-–]\s*", "-", text).replace(",", " ").split() or [text]:
        found = re.fullmatch(r"(\d{1,19})(?:-(\d{1,19}))?", part)
        if not found or int(found[2] or found[1]) < int(found[1]):
            raise TcmError(f"seeds: expected numbers and rising ranges such as 0-63 or 1,5,10-12, not {part[:40]!r}")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    if sum(seeds.stop - seeds.start for seeds in ranges) > MAX_IMAGES:
        raise TcmError(f"seeds: more than the limit of {MAX_IMAGES:,}")
    return ranges


def main(command: str, arguments: list[str]) -> None:
    options = parse(SampleOptions, command, arguments)
    ranges = parse_seeds(options.seeds)
    out = storage.absolute(options.out)
    count = sum(map(len, ranges))
    suffix = out.lower().rpartition(".")[2]
    if suffix == "png" and count > MAX_GRID_IMAGES:
        raise TcmError(f"a grid holds at most {MAX_GRID_IMAGES:,} images; write an .npz file or a folder")
    if suffix in ("jpg", "jpeg", "webp", "gif", "npy", "zip"):
        raise TcmError(f"{options.out}: --out is a .png, an .npz or a folder")
    spec = model_folder.read_info(storage.absolute(options.model)).backbone
    import numpy as np

    from tcm_ray.io import pictures
    from tcm_ray.models.exporters import sample_folder
    from tcm_ray.models.generator import BATCHES_IN_FLIGHT, Generator
    from tcm_ray.runtime.hardware import keep_freed_memory

    keep_freed_memory()
    generator = Generator.load(options.model, precision=options.precision, compile=options.compile)
    generator.requests(
        [seeds[-1] for seeds in ranges], options.steps, options.label
    )  # refuses before anything is written

    if suffix not in ("png", "npz"):
        origin = sample_folder.origin(
            storage.absolute(options.model), generator.requests([0], options.steps, options.label)[0]
        )
        sample_folder.claim(out, origin, itertools.chain(*ranges), options.overwrite)

    def drawn() -> Iterator[tuple[list[int], "np.ndarray"]]:
        seeds = itertools.chain(*ranges)
        with progress("sampling", count) as bar:
            while some := list(itertools.islice(seeds, max(generator.batch_size * BATCHES_IN_FLIGHT, 16))):
                yield some, generator.sample(some, options.steps, options.label)
                bar.advance(len(some))

    if suffix == "png":
        storage.write(out, pictures.png(pictures.grid(np.concatenate([images for _, images in drawn()]))))
    elif suffix == "npz":
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, spec.size, spec.size, spec.channels)}
        with (
            storage.writing(out) as path,
            zipfile.ZipFile(path, "w") as archive,
            archive.open("arr_0.npy", "w", force_zip64=True) as file,
        ):
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(images.tobytes() for _, images in drawn())
    else:

        def write(seed: int, image: "np.ndarray") -> None:
            storage.write(storage.join(out, sample_folder.file_name(seed)), pictures.png(image, origin), durable=False)

        with ThreadPoolExecutor(16 if storage.is_remote(out) else 1) as writers:
            for seeds, images in drawn():
                list(writers.map(write, seeds, images))
    show(f"{count:,} images in {out}")
