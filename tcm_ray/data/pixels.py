"""From an image file to square pixels, as a person sees them."""

import contextlib
import functools
import io
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from tcm_ray.data import formats, levels, tiffs
from tcm_ray.data.levels import Extent, Levels
from tcm_ray.errors import TcmError

MAX_PIXELS = 200_000_000
_MAX_ASPECT = 64
_DRAFT_MARGIN = 8  # times the size, down to which the JPEG decoder may halve
_JPEG_END = b"\xff\xd9"
_PNG_DEPTH = 24  # the byte that gives the bits of a sample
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
    """How an image becomes square 8-bit pixels."""

    size: int
    exact: bool = False  # the paper's ImageNet recipe alone: no EXIF, no colour profile, JPEGs decoded in full
    resize: bool = True  # if not, another size is an error
    levels: Levels | None = None  # for images of more than 8 bits; by default what their type suggests


class Decoded(NamedTuple):
    """An image's pixels and, if it had more than 8 bits, the extent of its values."""

    pixels: np.ndarray  # uint8 (size, size) for a grey image and (size, size, 3) for any other
    extent: Extent | None = None


@functools.cache
def _formats() -> tuple[str, ...]:
    with contextlib.suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    # On damaged metadata. Catching them around each image would not be safe in the loader's threads.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")
    Image.MAX_IMAGE_PIXELS = None  # `_open` has its own limit
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def square(content: bytes | np.ndarray, recipe: Recipe, page: int = 0) -> np.ndarray:
    """The pixels of `decode`."""
    return decode(content, recipe, page).pixels


def decode(content: bytes | np.ndarray, recipe: Recipe, page: int = 0) -> Decoded:
    """Makes an image file, one page of it, or an array into a square."""
    if isinstance(content, np.ndarray):
        image, extent = _from_samples(content, recipe)
        return Decoded(_fit(_visible(image, None), recipe), extent)
    opened = _open(content, page)
    if opened is None:
        return decode(tiffs.samples(content, page, MAX_PIXELS), recipe)
    if recipe.resize and not recipe.exact:  # JPEG can halve while decoding, which is nearly the box filter
        opened.draft(None, (_DRAFT_MARGIN * recipe.size,) * 2)
    image, extent = _eight_bits(opened, content, recipe, page)
    if recipe.exact:
        return Decoded(_fit(image if image.mode == "L" else image.convert("RGB"), recipe), extent)
    turn = _upright_turn(opened)
    image = _visible(image, opened.info.get("icc_profile"))
    return Decoded(_fit(image if turn is None else image.transpose(turn), recipe), extent)


def square_of_sound(content: bytes, recipe: Recipe) -> np.ndarray:
    """The pixels of `square`, sooner for a plain JPEG. The file must be known to be sound.

    imagecodecs has the same JPEG library as Pillow, with fewer copies around it, but overlooks a cut file.
    """
    import imagecodecs

    image = _open(content, 0)
    if image is None or (image.format, image.mode) != ("JPEG", "RGB") or content[-2:] != _JPEG_END:
        return square(content, recipe)
    is_drafted = min(image.size) >= 2 * _DRAFT_MARGIN * recipe.size
    if not recipe.exact and (is_drafted or image.info.get("icc_profile") or _upright_turn(image) is not None):
        return square(content, recipe)
    if image.size == (recipe.size, recipe.size):
        return imagecodecs.jpeg8_decode(content, outcolorspace="RGB")
    padded = imagecodecs.jpeg8_decode(content, outcolorspace="RGBA")  # as Pillow lays pixels out
    return _fit(Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1), recipe)


def width(content: bytes | np.ndarray) -> int:
    """Of an image file's first page, or of an array."""
    if isinstance(content, np.ndarray):
        return content.shape[1]
    image = _open(content, 0)
    return image.width if image else tiffs.samples(content, 0, MAX_PIXELS).shape[1]


def _open(content: bytes, page: int) -> Image.Image | None:
    """None for a TIFF that Pillow has no mode for, such as floats in colour."""
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except UnidentifiedImageError:
        if content.startswith(formats.TIFF_START):
            return None
        if content.startswith(formats.LFS_START):
            raise TcmError(formats.LFS_POINTER) from None
        if content[4:8] == b"ftyp" and "HEIF" not in _formats():
            raise TcmError("HEIC needs the heif extra: pip install pillow-heif") from None
        raise TcmError("not an image" if content else "empty file") from None
    if page:
        image.seek(page)
    if image.width * image.height > MAX_PIXELS:
        raise TcmError(f"{image.width}×{image.height} is past the limit of {MAX_PIXELS:,} pixels")
    return image


def _eight_bits(image: Image.Image, content: bytes, recipe: Recipe, page: int) -> tuple[Image.Image, Extent | None]:
    if image.mode[0] in "IF":
        samples = np.asarray(image)
        grey, extent = _from_samples(samples, recipe)
        if "transparency" in image.info:
            grey.paste(255, mask=Image.fromarray(samples == image.info["transparency"]))
        return grey, extent
    extent = None
    if (deep := _deep_colour(image, content, page)) is not None:
        scaled, extent = _from_samples(deep, recipe)
        if recipe.levels not in (None, levels.SIXTEEN_BITS):
            return scaled, extent
    image.load()  # of 16-bit colour, Pillow keeps the high bytes
    return image, extent


def _deep_colour(image: Any, content: bytes, page: int) -> np.ndarray | None:
    if image.format == "PNG" and content[_PNG_DEPTH] == 16:
        import imagecodecs  # few collections need it

        return imagecodecs.png_decode(content)
    if image.format == "TIFF" and image.mode != "CMYK" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8:
        return tiffs.samples(content, page, MAX_PIXELS)
    return None


def _from_samples(samples: np.ndarray, recipe: Recipe) -> tuple[Image.Image, Extent | None]:
    if samples.ndim == 3 and samples.shape[2] == 1:
        samples = samples[..., 0]
    if samples.dtype in (np.uint8, np.bool_):
        return Image.fromarray(samples), None
    has_alpha = samples.ndim == 3 and samples.shape[2] in (2, 4)
    colour = samples[..., :-1] if has_alpha else samples
    extent = levels.extent(colour)
    scaled = levels.to_bytes(colour, recipe.levels or extent.nominal)
    if has_alpha:  # opaque is the type's greatest value, or the colours' white
        alpha = samples[..., -1]
        opaque = max(float(alpha.max()), (recipe.levels or extent.nominal)[1] if samples.dtype.kind != "f" else 1)
        scaled = np.dstack([scaled, levels.to_bytes(alpha, (0, opaque))])
    return Image.fromarray(scaled), extent


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # unreadable EXIF is common, and the pixels are fine
        return None


def _visible(image: Image.Image, profile: bytes | None) -> Image.Image:
    """The image in mode L or RGB: transparency on white, colours in sRGB."""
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
        return _array(image)
    if not recipe.resize:
        raise TcmError(f"is {image.width}×{image.height}, not {size}×{size}")
    if max(image.size) > _MAX_ASPECT * min(image.size):  # enlarging a sliver whole would take gigabytes
        image = _centre(image, *(min(side, _MAX_ASPECT * min(image.size)) for side in image.size))
    while min(image.size) >= 2 * size:
        if image.width % 2 or image.height % 2 or image.height > 2 * image.width:
            image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
        else:  # the same pixels in half the time, since the box filter too halves widths first, unless tall
            image = image.reduce((2, 1)).reduce((1, 2))
    if image.size == (size, size):
        return _array(image)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return _array(_centre(image, size, size))


def _array(image: Image.Image) -> np.ndarray:
    if image.mode == "RGBX":
        return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
    return np.asarray(image)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
