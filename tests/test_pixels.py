"""From an image file to a square of pixels."""

import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import INPUTS, image_file, needs_inputs, noise_images

from tcm_ray.benchmarks.fixtures import photograph
from tcm_ray.data import pixels
from tcm_ray.data.pixels import Recipe

IMAGE = noise_images(1, 32)[0]


def test_pixels_are_as_a_person_sees_them():
    def seen(content):
        return pixels.square(content, Recipe(32))

    grey = IMAGE[..., 0]
    assert np.array_equal(seen(image_file(grey.astype(np.uint16) * 257)), grey)
    assert (seen(image_file(np.dstack([IMAGE, 0 * grey]))) == 255).all()
    assert (seen(image_file(np.dstack([0 * grey, 0 * grey + 128]))) == 127).all()
    palette = Image.fromarray(IMAGE).quantize(8)
    expected = np.where(np.asarray(palette)[..., None] == 3, 255, np.asarray(palette.convert("RGB")))
    assert np.array_equal(seen(image_file(palette, transparency=3)), expected)
    assert np.array_equal(seen(image_file(Image.fromarray(IMAGE).convert("CMYK"), "TIFF")), IMAGE)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for kind in ("PNG", "TIFF", "JPEG"):
            content = image_file(IMAGE, kind, exif=exif)
            assert np.array_equal(seen(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))), kind
        assert np.array_equal(pixels.square(image_file(IMAGE, exif=exif), Recipe(32, exact=True)), IMAGE)
    assert np.array_equal(seen(image_file(IMAGE, exif=b"Exif\0\0broken")), IMAGE)


@given(st.integers(20, 1300), st.integers(20, 1300))
def test_the_imagenet_recipe(width, height):
    content = photograph(np.random.default_rng(0), width, height)
    image = Image.open(io.BytesIO(content))
    while min(image.size) >= 128:
        image = image.resize([side // 2 for side in image.size], Image.Resampling.BOX)
    large = np.asarray(
        image.resize([round(side * (64 / min(image.size))) for side in image.size], Image.Resampling.BICUBIC)
    )
    expected = large[(len(large) - 64) // 2 :, (large.shape[1] - 64) // 2 :][:64, :64]
    assert np.array_equal(pixels.square(content, Recipe(64, exact=True)), expected)
    assert np.abs(pixels.square(content, Recipe(64)).astype(int) - expected).mean() < 2.5


def one(name):
    return pixels.square((INPUTS / name).read_bytes(), Recipe(32)).astype(int)


@needs_inputs
def test_public_images():
    upright = one("image-modes/hopper.jpg")
    for name in (
        "hopper_orientation_2.jpg",
        "hopper_orientation_6.jpg",
        "hopper_orientation_7.jpg",
        "hopper.gif",
        "hopper.webp",
    ):
        assert np.abs(one(f"image-modes/{name}") - upright).mean() < 6, name
    assert np.abs(one("image-modes/pil_sample_cmyk.jpg") - one("image-modes/pil_sample_rgb.jpg")).mean() < 6
    assert np.abs(one("image-modes/pil123p.png") - one("image-modes/pil123rgba.png")).mean() < 6
    for shallow, deep in (("6a08", "6a16"), ("4a08", "4a16")):
        assert one(f"pngsuite/basn{shallow}.png")[0, 0].min() == one(f"pngsuite/basn{deep}.png")[0, 0].min() == 255
    assert 60 < one("pngsuite/basn0g16.png").mean() < 200 and (one("pngsuite/tbrn2c08.png")[0, 0] == 255).all()
