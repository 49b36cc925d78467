"""From an image file to square pixels, as a person sees them."""

import contextlib
import functools
import io
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tcm_ray.errors import TcmError

MAX_PIXELS = 200_000_000
_MAX_ASPECT = 64
# Not EPS, which is a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Recipe:
    size: int
    exact: bool = False  # the paper's ImageNet recipe alone: no EXIF, no colour profile, JPEGs decoded in full
    resize: bool = True  # if not, another size is an error


@functools.cache
def _formats() -> tuple[str, ...]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    Image.MAX_IMAGE_PIXELS = None  # `_open` has its own limit
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def square(content: bytes | np.ndarray, recipe: Recipe) -> np.ndarray:
    """uint8 (size, size) for a grey image and (size, size, 3) for any other."""
    if isinstance(content, np.ndarray):
        return _fit(_visible(Image.fromarray(content), None), recipe)
    with warnings.catch_warnings(action="ignore"):  # about damaged metadata
        image = _open(content)
        if recipe.exact:
            return _fit(image if image.mode == "L" else image.convert("RGB"), recipe)
        if recipe.resize:  # JPEG can halve while decoding, which is nearly the recipe's box filter
            image.draft(None, (8 * recipe.size, 8 * recipe.size))
        image.load()
        turn = _upright_turn(image)
        image = _visible(image, image.info.get("icc_profile"))
        return _fit(image if turn is None else image.transpose(turn), recipe)


def width(content: bytes | np.ndarray) -> int:
    return content.shape[1] if isinstance(content, np.ndarray) else _open(content).width


def _open(content: bytes) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp" and "HEIF" not in _formats():
            raise TcmError("HEIC needs the heif extra: pip install pillow-heif") from None
        raise TcmError("not an image" if content else "empty file") from None
    if image.width * image.height > MAX_PIXELS:
        raise TcmError(f"{image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable EXIF is common, and the pixels are fine
        return None


def _visible(image: Image.Image, profile: bytes | None) -> Image.Image:
    """The image in mode L or RGB: deep samples scaled, transparency on white, colours in sRGB."""
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        white = (1 if samples.max() <= 1 else 255) if image.mode == "F" else 65535
        levels = (samples * np.float32(255 / white)).clip(0, 255).round().astype(np.uint8)
        levels[samples == image.info.get("transparency", -1)] = 255
        return Image.fromarray(levels)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert(mode)
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == mode else image.convert(mode)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in (source.profile.profile_description or ""):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError):  # viewers ignore a broken profile too
        return None


def _fit(image: Image.Image, recipe: Recipe) -> np.ndarray:
    """Halve with a box filter while the short side is twice the size; bicubic to the size; centre crop."""
    size = recipe.size
    if image.size == (size, size):
        return np.asarray(image)
    if not recipe.resize:
        raise TcmError(f"is {image.width}×{image.height}, not {size}×{size}")
    if max(image.size) > _MAX_ASPECT * min(image.size):  # enlarging a sliver whole would take gigabytes
        image = _centre(image, *(min(side, _MAX_ASPECT * min(image.size)) for side in image.size))
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return np.asarray(_centre(image, size, size))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
