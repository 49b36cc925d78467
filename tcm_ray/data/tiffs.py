"""What Pillow does not tell of a TIFF: which of its pages are images, and samples of more than 8 bits in colour."""

import contextlib
import io
import logging
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tcm_ray.errors import TcmError


@contextlib.contextmanager
def _opened(file: Any) -> Iterator[Any]:
    import tifffile  # most collections have no TIFF

    logging.getLogger("tifffile").addHandler(_SILENCE)
    with tifffile.TiffFile(file) as tiff:
        yield tiff


_SILENCE = logging.NullHandler()  # or Python prints the library's remarks on damaged metadata


def pages(file: IO[bytes]) -> list[int]:
    """The pages that are images of their own, rather than thumbnails, levels of a pyramid or transparency masks."""
    try:
        with _opened(file) as tiff:
            full = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)]
            return [page.index for page in full if 2 * page.imagewidth > full[0].imagewidth + 1] or [0]
    except (TcmError, ImportError):
        raise
    except Exception:  # the decoder will say what is wrong with it
        return [0]


def samples(content: bytes, page: int, max_pixels: int) -> np.ndarray:
    """A page's values as they are stored, (H, W) or (H, W, C)."""
    with _opened(io.BytesIO(content)) as tiff:
        found = tiff.pages[page]
        if math.prod(found.shape) > 4 * max_pixels or found.imagewidth * found.imagelength > max_pixels:
            raise TcmError(f"{found.imagewidth}×{found.imagelength} is past the limit of {max_pixels:,} pixels")
        if found.samplesperpixel > 4 or found.axes not in ("YX", "YXS", "SYX"):
            raise TcmError(f"has shape {found.shape}; export one band, or three")
        values = found.asarray(maxworkers=1)
        return values.transpose(1, 2, 0) if found.axes == "SYX" else values
