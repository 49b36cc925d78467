"""Images for people to look at."""

import io
import math

import numpy as np
from PIL import Image, PngImagePlugin

_LEGIBLE_PIXELS = 64
# apart from both black and white pictures
_PADDING = 4
_PADDING_GREY = 128


def png(image: np.ndarray, origin: str = "") -> bytes:
    """uint8 (H, W, C) as a PNG file, which names its origin if it is given one."""
    file = io.BytesIO()
    notes = PngImagePlugin.PngInfo()
    if origin:
        notes.add_text("Software", origin)
    Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).save(file, "PNG", compress_level=1, pnginfo=notes)
    return file.getvalue()


def grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """uint8 (N, H, W, C) side by side, padded, and enlarged by whole pixels."""
    count, size, _, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    zoom = math.ceil(_LEGIBLE_PIXELS / size)
    cell = size * zoom + _PADDING
    height, width = (cells * cell + _PADDING for cells in (math.ceil(count / columns), columns))
    sheet = np.full((height, width, channels), _PADDING_GREY, np.uint8)
    for index, image in enumerate(images):
        top, left = (place * cell + _PADDING for place in divmod(index, columns))
        sheet[top : top + size * zoom, left : left + size * zoom] = image.repeat(zoom, 0).repeat(zoom, 1)
    return sheet
