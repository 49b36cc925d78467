"""`tcm prepare` beside a plain one-process loop of Pillow and `webdataset.ShardWriter`."""

import io
import tarfile
import time
from collections.abc import Iterator

from PIL import Image, ImageOps

from tcm_ray.benchmarks import Inputs, Result, fixtures, in_new_process, peak_megabytes, seconds
from tcm_ray.io import storage


def _files(source: str) -> Iterator[tuple[str, bytes]]:
    """The image files of a tar, or of a folder of tars and images."""
    for path in [storage.join(source, name) for name in storage.list_files(source)] or [source]:
        if tarfile.is_tarfile(path):
            with tarfile.open(path, "r|*") as archive:
                yield from ((m.name, file.read()) for m in archive if (file := archive.extractfile(m)))
        else:
            yield path, storage.read(path)


def _plain(source: str, destination: str, size: int) -> float:
    import webdataset

    started = time.perf_counter()
    count = 0
    with webdataset.ShardWriter(f"{destination}/plain-%06d.tar", maxcount=10_000, verbose=0) as shards:
        for count, (name, content) in enumerate(_files(source), 1):
            image = ImageOps.fit(Image.open(io.BytesIO(content)).convert("RGB"), (size, size))
            shards.write({"__key__": f"{count:09d}", "png": image, "cls": 0, "json": {"source": name}})
    return count / (time.perf_counter() - started)


def _ours(source: str, scratch: str, size: int) -> tuple[float, float]:
    from tcm_ray.data import manifest

    taken = seconds(lambda: fixtures.shards(scratch, source, 0, size))
    return manifest.read(f"{scratch}/shards").count / taken, peak_megabytes()


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the rates of preparing."""
    cases = {"small-images": (50_000, 32, 32, 32), "camera-jpegs": (60, 4032, 3024, 64)}
    for name, (count, width, height, size) in cases.items():
        if name in inputs.names:
            given = storage.absolute(inputs.data) if inputs.data and name == "small-images" else None
            source = given or fixtures.photograph_archive(f"{inputs.scratch}/photos.tar", count, width, height)
            baseline = in_new_process(_plain, source, inputs.scratch, size)
            rate, memory = in_new_process(_ours, source, inputs.scratch, size)
            yield Result(name, rate, baseline, "images/s", {"main_process_megabytes": round(memory)})
