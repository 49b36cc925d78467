"""A generator as a `torch.export` program or an ONNX model, from noise to pixels, with a model card."""

import contextlib
import functools
import json
import logging
import sys
import tempfile
import warnings

import jinja2
import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.method import preconditioners, samplers
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator

PROGRAM, ONNX, CARD = "model.pt2", "model.onnx", "README.md"


class _Sampler(nn.Module):
    def __init__(self, generator: Generator, steps: int) -> None:
        super().__init__()
        self.network = generator.network
        self.times = samplers.consistency_times(steps, generator.info.mid_time)

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """`noise` is float32 (N, steps, C, H, W), and the result uint8 (N, H, W, C)."""
        denoise = functools.partial(preconditioners.denoise, functools.partial(self.network, labels=labels))
        times = [noise.new_full(noise.shape[:1], t) for t in self.times]
        return preconditioners.to_pixels(samplers.consistency_sample(denoise, noise.unbind(1), times))


def export(model: str, destination: str, steps: int, onnx: bool) -> None:
    generator = Generator.load(model, "cpu")
    info = generator.info
    if info.is_diffusion:
        raise TcmError(f"{model}: is a diffusion model; export a model of stage 1 or stage 2")
    noise, labels = generator.randomness(generator.requests(range(3), steps))
    inputs = {"noise": torch.stack(noise, dim=1)} | ({} if labels is None else {"labels": labels})
    sampler = _Sampler(generator, steps).eval()
    for weight in sampler.parameters():  # an archive stores plain layouts only
        weight.data = weight.data.contiguous()
    rows = torch.export.Dim("batch", min=1)
    program = torch.export.export(sampler, tuple(inputs.values()), dynamic_shapes=tuple({0: rows} for _ in inputs))
    program.example_inputs = None  # they would be stored as a pickle
    for node in program.graph.nodes:  # these hold the paths of the machine that exported
        node.meta.pop("stack_trace", None)
    with storage.writing(storage.join(destination, PROGRAM)) as path:
        torch.export.save(program, path)
    if onnx:
        _write_onnx(program, inputs, destination)
    info.write(storage.join(destination, model_folder.CONFIG))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, lstrip_blocks=True)
    templates.filters["json"] = json.dumps  # on one line inside a code block, so that users' text stays text
    card = templates.get_template("card.md.jinja").render(info=info, spec=info.backbone, steps=steps, onnx=onnx)
    storage.write(storage.join(destination, CARD), card.encode())


def _write_onnx(program: torch.export.ExportedProgram, inputs: dict[str, Tensor], destination: str) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
        converted = torch.onnx.export(
            program, tuple(inputs.values()), input_names=list(inputs), output_names=["images"], verbose=False
        )
    assert converted is not None
    with tempfile.TemporaryDirectory() as folder:  # above 2 GB the weights go into a second file
        converted.save(f"{folder}/{ONNX}")
        for name in storage.list_files(folder):
            storage.copy(f"{folder}/{name}", storage.join(destination, name))
