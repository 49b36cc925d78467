"""A generator as a `torch.export` program or an ONNX model, from noise to pixels, with a model card."""

import contextlib
import functools
import io
import json
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import jinja2
import torch
from torch import Tensor, nn

from tcm_ray.errors import TcmError, describe
from tcm_ray.io import storage
from tcm_ray.method import preconditioners, samplers
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator

PROGRAM = "model.pt2"
ONNX = "model.onnx"
CARD = "README.md"


class _Sampler(nn.Module):
    classes: Tensor

    def __init__(self, generator: Generator, steps: int) -> None:
        super().__init__()
        self.denoiser = generator.denoiser
        self.times = generator.times(steps)
        self.register_buffer("classes", torch.arange(max(generator.info.backbone.classes, 1)))

    def forward(self, noise: Tensor, labels: Tensor | None = None) -> Tensor:
        """`noise` is float32 (N, steps, C, H, W), and the result uint8 (N, H, W, C)."""
        if labels is not None:  # every runtime refuses a look-up past the end, but some wrap one below zero
            labels = self.classes.index_select(0, labels.where(labels >= 0, len(self.classes)))
        denoise = functools.partial(self.denoiser, labels=labels)
        times = [noise.new_full(noise.shape[:1], t) for t in self.times]
        return preconditioners.to_pixels(samplers.consistency_sample(denoise, noise.unbind(1), times))


def export(model: str, destination: str, steps: int, onnx: bool) -> None:
    """Writes the program, the config and the card. No file replaces an old one until all are whole."""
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
    try:
        program = torch.export.export(sampler, tuple(inputs.values()), dynamic_shapes=tuple({0: rows} for _ in inputs))
    except Exception as error:  # a registered backbone can do anything
        raise TcmError(f"{model}: torch.export cannot trace its {info.backbone.kind}: {describe(error)}") from error
    program.example_inputs = None  # they would be stored as a pickle
    for node in program.graph.nodes:  # these hold the paths of the machine that exported
        node.meta.pop("stack_trace", None)
    archive = io.BytesIO()  # torch aborts the process if it cannot write a file
    torch.export.save(program, archive)
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, lstrip_blocks=True)
    templates.filters["json"] = json.dumps  # on one line inside a code block, so that users' text stays text
    card = templates.get_template("card.md.jinja").render(info=info, spec=info.backbone, steps=steps, onnx=onnx)
    files = {CARD: card.encode(), model_folder.CONFIG: info.encoded()}
    files |= _onnx_files(program, inputs) if onnx else {}
    files[PROGRAM] = archive.getvalue()
    with contextlib.ExitStack() as together:
        for name, content in files.items():
            Path(together.enter_context(storage.writing(storage.join(destination, name)))).write_bytes(content)
    for name in storage.list_files(destination):
        if name.startswith(ONNX) and name not in files:  # it would be of the model before
            storage.remove(storage.join(destination, name))


def _onnx_files(program: torch.export.ExportedProgram, inputs: dict[str, Tensor]) -> dict[str, bytes]:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            converted = torch.onnx.export(
                program, tuple(inputs.values()), input_names=list(inputs), output_names=["images"], verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise TcmError(f"ONNX cannot express this model: {describe(error.__cause__ or error)}") from error
    assert converted is not None
    with tempfile.TemporaryDirectory() as folder:  # above 2 GB the weights go into a second file
        converted.save(f"{folder}/{ONNX}")
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
