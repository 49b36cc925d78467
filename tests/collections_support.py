"""Made-up collections, and what `prepare` makes of them."""

import io
import json
import zipfile

import numpy as np
from support import image_file, noise_images, write_files

from tcm_ray.api.preparing import prepare
from tcm_ray.data.shards import Shards

IMAGES = noise_images(12, 16)
FILES = [image_file(image) for image in IMAGES]
MASK = image_file((IMAGES[11, ..., 0] > 127).astype(np.uint8) * 255)


def zip_bytes(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def saved(write):
    content = io.BytesIO()
    write(content)
    return content.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def packed(tmp_path, files, source="", **options):
    """The manifest, the samples and the report."""
    made = prepare(
        write_files(tmp_path / "in", files) / source, tmp_path / "out", **{"size": 16, "ray": False} | options
    )
    samples = Shards(str(tmp_path / "out")).rows(0, made.count)
    return made, samples, json.loads((tmp_path / "out/report.json").read_text())


def taken(tmp_path, files, source="", **options):
    """The numbers of the `IMAGES` that were packed, each with its class."""
    made, samples, _ = packed(tmp_path, files, source, **options)
    numbers = {image.tobytes(): number for number, image in enumerate(IMAGES)}
    names = [made.class_names[label] if made.class_names else None for label in samples.labels]
    return sorted(zip((numbers.get(image.tobytes(), -1) for image in samples.images), names, strict=True))
