"""A folder of samples, one PNG for each seed. Each file says what drew it, so that two kinds are never mixed."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.models.generator import SampleRequest

_SAMPLE = re.compile(r"\d{6,}\.png")
_HEADER_BYTES = 256


def file_name(seed: int) -> str:
    """The name of a seed's image."""
    return f"{seed:06d}.png"


def origin(model: str, request: SampleRequest) -> str:
    """Names the weights and the sampler. Labels are left out, since a folder may be filled class by class."""
    weights = model_folder.sampled_checksum(storage.join(model, model_folder.WEIGHTS))
    info = model_folder.read_info(model)
    mid_time = f", mid time {info.mid_time:g}" if request.steps > 1 and not info.is_diffusion else ""
    return f"tcm-ray, weights {weights:08x}, {request.steps} calls{mid_time}."


def claim(folder: str, wanted: str, seeds: Iterable[int], overwrite: bool) -> None:
    """Refuses a folder with numbered images of another origin. With `overwrite`, they must all be replaced."""
    if storage.exists(folder):
        raise TcmError(f"{folder}: is a file; --out is a .png, an .npz or a folder")

    def is_foreign(name: str) -> bool:
        return wanted.encode() not in storage.read(storage.join(folder, name), length=_HEADER_BYTES)

    present = list(filter(_SAMPLE.fullmatch, storage.list_files(folder)))
    with ThreadPoolExecutor(16) as readers:
        foreign = {name for name, found in zip(present, readers.map(is_foreign, present), strict=True) if found}
    if foreign and overwrite:
        foreign.difference_update(map(file_name, seeds))
    if foreign:
        way_out = (
            "these seeds would not replace it; use a new folder" if overwrite else "use a new folder, or --overwrite"
        )
        raise TcmError(f"{folder}: holds {min(foreign)}, which this model did not draw in this way; {way_out}")
