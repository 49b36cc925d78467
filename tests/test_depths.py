"""Images of more than 8 bits get one range for their collection, and stacks give every page."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from collections_support import FILES, IMAGES, packed, saved, taken, zip_bytes
from support import image_file

from tcm_ray import TcmError

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def tiff(values, **options):
    return saved(lambda file: tifffile.imwrite(file, values, **options))


def colour(values):
    return np.dstack([values, values[::-1], values.T])


WRITERS = {
    "grey.png": image_file,
    "grey.tif": tiff,
    "big-endian.tif": lambda values: tiff(values, byteorder=">", compression="zlib"),
    "grey.npy": lambda values: saved(lambda file: np.save(file, values)),
    "colour.png": lambda values: imagecodecs.png_encode(colour(values)),
    "colour.tif": lambda values: tiff(colour(values), photometric="rgb", compression="lzw"),
    "planes.tif": lambda values: tiff(colour(values).transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
}


@pytest.mark.parametrize(
    ("kind", "dtype", "low", "high"),
    [
        *((kind, np.uint16, 0, 4095) for kind in WRITERS),
        ("grey.png", np.uint16, 0, 1023),
        ("grey.tif", np.uint16, 0, 16383),
        ("grey.png", np.uint16, 0, 65535),
        ("grey.tif", np.int16, -1024, 3071),
        ("big-endian.tif", np.int16, -1024, 3071),
        ("grey.tif", np.int32, -70000, 70000),
        ("grey.tif", np.float32, 300, 2800),
        ("grey.tif", np.float32, 0, 255),
        ("grey.tif", np.float64, -1, 1),
        ("colour.tif", np.float32, 0, 1),
    ],
)
@pytest.mark.parametrize("exact", [False, True])
def test_one_range_keeps_a_dark_image_dark(kind, dtype, low, high, exact, tmp_path):
    shares = (RAMP / 300, RAMP)
    files = {f"{i}-{kind}": WRITERS[kind]((low + (high - low) * share).astype(dtype)) for i, share in enumerate(shares)}
    made, samples, report = packed(tmp_path, files, exact=exact)
    assert made.levels == tuple(report["levels"]) == (low, high)
    for image, share in zip(sorted(samples.images[..., 0], key=np.sum), shares, strict=True):
        assert np.abs(image - 255 * share).max() <= 1


def test_no_data_sets_no_range_and_minus_one_is_not_white(tmp_path):
    heights = np.linspace(-2, 253, 256, dtype=np.float32).reshape(16, 16)
    holes = heights.copy()
    holes[5, :3] = np.nan, -9999, -3.4e38
    made, samples, _ = packed(tmp_path / "a", {"a.tif": tiff(holes)})
    assert made.levels == (-2, 253) and not samples.images[0, 5, :3].any()
    _, samples, _ = packed(tmp_path / "b", {"a.tif": tiff(heights.round().astype(np.int16))})
    assert np.array_equal(samples.images.ravel(), np.arange(256))


def test_a_given_range_settles_unlike_types(tmp_path):
    files = {"a.tif": tiff(RAMP.astype(np.float32)), "b.tif": tiff((RAMP * 1000).astype(np.uint16))}
    with pytest.raises(TcmError, match="--levels"):
        packed(tmp_path, files)
    made, samples, _ = packed(tmp_path, files, levels=(0, 500))
    assert made.levels == (0, 500) and (max(samples.images, key=np.sum)[8:] == 255).all()


def test_every_page_of_a_stack_but_no_thumbnail(tmp_path):
    def with_thumbnail(file):
        with tifffile.TiffWriter(file) as writer:
            writer.write(IMAGES[5])
            writer.write(IMAGES[5, ::4, ::4], subfiletype=1)

    files = {"a/stack.tif": tiff(IMAGES[:3], photometric="rgb"), "a/one.tif": saved(with_thumbnail)}
    files |= {"b.zip": zip_bytes({"stack.tiff": tiff(IMAGES[3:5], photometric="rgb"), "c.png": FILES[6]})}
    assert taken(tmp_path, files) == list(enumerate("aaabbab"))
