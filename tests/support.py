"""Small data, models and commands for the tests."""

import contextlib
import io
import json
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tcm_ray import Config
from tcm_ray.benchmarks.plain import lively
from tcm_ray.cli import main, train
from tcm_ray.config import values
from tcm_ray.config.sections import StageConfig
from tcm_ray.data.pixels import Recipe
from tcm_ray.data.prepare import prepare
from tcm_ray.io import storage
from tcm_ray.method.times import TimeRange
from tcm_ray.models import model_folder
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import BuiltInSpec, EDMSpec
from tcm_ray.runtime.parallel import Pool
from tcm_ray.training.chain import Chain
from tcm_ray.training.draws import draw

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
INPUTS = ROOT.parent / "shared" / "inputs"
needs_inputs = pytest.mark.skipif(not INPUTS.exists(), reason="no folder of public sample files beside the checkout")
THREAD_POOL = Pool(ThreadPoolExecutor(1).submit, 1)


def noise_images(count, size=8, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, size, size, channels), np.uint8)


def make_shards(folder, count, size=8, destination=None, **options):
    np.savez(folder / "source.npz", noise_images(count, size), np.arange(count) % 3)
    destination = destination or str(folder / "shards")
    prepare([str(folder / "source.npz")], destination, Recipe(size), THREAD_POOL, **{"shard_samples": 128} | options)
    return destination


def tiny_spec(kind, **changes):
    shape = {"size": 8, "channels": 3, "classes": 3, "width": 16, "multipliers": (1, 2), "blocks": 1}
    return BuiltInSpec(kind=kind, attention=(4,), head_channels=8, **shape | changes)


def make_model(folder, kind, seed=0, stage="stage1", names=("0", "1", "2"), **changes):
    spec = tiny_spec(kind, classes=len(names), **changes)
    info = ModelInfo(stage=stage, backbone=spec, class_names=names, step=100, gap=0.05)
    model_folder.save(str(folder), info, lively(spec, seed).state_dict())
    return str(folder)


def config_of(stage, **changes):
    """The dataclass's defaults, which are CIFAR-10's where the paper has a value."""
    return values.changed(StageConfig(stage=stage), **changes)


def brief(shards, run, **changes):
    """A config whose three stages take a second or two."""
    usual = {"ray": False, "max_steps": 3, "batch": 8, "eval_samples": 4, "dfid_times": [], "warmup": 0}
    shape = {} if "backbone" in changes or "init" in changes else {"width": 8, "blocks": 1}
    return Config.from_preset("digits", **{"data": shards, "run": run} | usual | shape | changes)


def contents(folder):
    """Every file below a local or remote folder, by name."""
    return {name: storage.read(f"{folder}/{name}") for name in storage.list_files(str(folder))}


def edm(backbone):
    return Denoiser(backbone, EDMSpec())


def draws_of(config, step, gap, rows=None):
    rows = np.arange(config.batch) if rows is None else rows
    return draw(config.objective, config.seed, step, gap, TimeRange(), rows)


def resolved(*flags, stage="stage2"):
    """The config that a command's flags make, and its stage's settings."""
    config = train.resolve(train.TrainOptions, stage, stage, list(map(str, flags)))[1]
    return config, Chain(config, stage).named().config


def quick(shards, run, init, steps=6, batch=10):
    """Flags of a short run with dropout on."""
    flags = f"--max-steps {steps} --batch {batch} --eval-samples 8 --eval-every 1000 --log-every 2 --dropout 0.3"
    flags += " --learning-rate 1e-3 --optimizer radam --gap-min 0.05 --t-prime 1 --mid-ratio 1 --dfid-times"
    return ["--data", shards, "--run", str(run), "--init", init, *flags.split()]


def weights_of(folder):
    tensors = model_folder.read_tensors(f"{folder}/model.safetensors")
    return torch.cat([tensors[name].flatten().nan_to_num(neginf=0) for name in sorted(tensors)])


def departure(folder, expected, start):
    """How far two trained models are apart, as a share of how far training moved one of them."""
    ours, theirs, origin = map(weights_of, (folder, expected, start))
    return float((ours - theirs).norm() / (theirs - origin).norm())


def image_file(pixels, kind="PNG", **options):
    image, file = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels), io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tar_bytes(files, mode="w"):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *arguments):
        self.capsys.readouterr()
        return main(list(map(str, arguments))), self.capsys.readouterr()

    def __call__(self, *arguments):
        status, printed = self.run(*arguments)
        assert status == 0, printed.err
        return printed.out + printed.err

    def json(self, *arguments):
        status, printed = self.run(*arguments, "--json")
        assert status == 0, printed.err
        return json.loads(printed.out)

    def refuses(self, *arguments):
        """The error, which must be one line."""
        status, printed = self.run(*arguments)
        assert status == 1, printed.err
        assert printed.err.splitlines()[-1].startswith("error: "), printed.err
        return printed.err.splitlines()[-1]


class Process:
    """A `tcm` command in a process of its own."""

    def __init__(self, log, *arguments, prefix=(), **options):
        self.log = Path(log)
        with self.log.open("w") as file:
            command = [*prefix, sys.executable, "-m", "tcm_ray", *map(str, arguments)]
            self.process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True, **options)

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition, seconds=240):
        def reached():
            ended, result = self.process.poll() is not None, condition()
            assert result or not ended, self.output
            return result

        return wait_for(reached, seconds, lambda: self.output)

    def finish(self, status=0, seconds=900):
        assert self.process.wait(seconds) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()


def run_process(log, *arguments, status=0, **options):
    with Process(log, *arguments, **options) as process:
        return process.finish(status)


def wait_for(condition, seconds=60, context=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{context()}"
        time.sleep(0.05)
    return result


@contextlib.contextmanager
def page_in(playwright, program):
    """A browser page that fails the test on any script error or request beyond this machine."""
    faults = []
    with playwright() as driver:
        quiet = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = driver.chromium.launch(executable_path=program, args=quiet).new_page()
        page.on("pageerror", lambda error: faults.append(error))
        local = ("file:", "data:", "blob:", "http://127.0.0.1")
        page.on("request", lambda request: request.url.startswith(local) or faults.append(request.url))
        yield page
    assert not faults
