"""`tcm benchmark`."""

import importlib
import importlib.util
import json
import tempfile
from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray import benchmarks
from tcm_ray.cli.parsing import parse
from tcm_ray.errors import require, unknown
from tcm_ray.io import storage
from tcm_ray.io.console import say

_NEED_RAY = ("job", "serve")


@dataclass(frozen=True)
class BenchmarkOptions:
    """Times this package beside plain baselines, in one run. A ratio above 1 is in our favour."""

    names: Annotated[tuple[str, ...], tyro.conf.Positional, tyro.conf.arg(metavar="NAME...")] = ()
    """Groups (step, sample, faithfulness, loader, streaming, prepare, evaluate, job, serve), cases
    (step/cifar10-stage2), or headline for the three training steps and sampling."""
    json: bool = False
    """Print a list of {name, ours, baseline, ratio, unit, ...}."""
    data: str | None = None
    """Images for loader, prepare and faithfulness, in place of made-up ones."""
    model: str | None = None
    """A generator for faithfulness and serve, in place of random weights; for faithfulness also a diffusers model."""
    teacher: str | None = None
    """The model's teacher, for faithfulness. By default the model itself, as at the start of stage 2."""
    compile: bool | None = None
    """Compile our side of step and sample. By default on GPUs only."""


def _chosen(names: tuple[str, ...]) -> dict[str, frozenset[str]]:
    cases = [f"{group}/{case}" for group, members in benchmarks.GROUPS.items() for case in members]
    names = (*(name for name in names if name != "headline"), *(benchmarks.HEADLINE if "headline" in names else ()))
    for name in names:
        if name not in cases and name not in benchmarks.GROUPS:
            raise unknown("benchmark", name, ["headline", *benchmarks.GROUPS, *cases])
    has_ray = importlib.util.find_spec("ray") is not None
    names = names or tuple(group for group in benchmarks.GROUPS if has_ray or group not in _NEED_RAY)
    return {
        group: chosen
        for group, members in benchmarks.GROUPS.items()
        if (chosen := frozenset(case for case in members if group in names or f"{group}/{case}" in names))
    }


def main(command: str, arguments: list[str]) -> None:
    options = parse(BenchmarkOptions, command, arguments)
    rows = []
    chosen = _chosen(options.names)
    if "serve" in chosen:
        require("aiohttp", "benchmark", "the serve benchmark")
    for group, cases in chosen.items():
        with tempfile.TemporaryDirectory(dir=storage.cache_folder("scratch")) as scratch:
            inputs = benchmarks.Inputs(cases, scratch, options.data, options.model, options.teacher, options.compile)
            for result in importlib.import_module(f"tcm_ray.benchmarks.{group}").run(inputs):
                name = f"{group}/{result.name}"
                figures = {"name": name, "ours": result.ours, "baseline": result.baseline, "ratio": result.ratio}
                rows.append(figures | {"unit": result.unit} | result.details)
                details = ", ".join(f"{key} {value}" for key, value in result.details.items() if key != "table")
                line = (
                    f"{name:<34}{result.ratio:6.2f}×  {result.ours:,.5g} against {result.baseline:,.5g} {result.unit}"
                )
                (say if options.json else print)(f"{line}  {details}".rstrip())
    if options.json:
        print(json.dumps(rows, indent=1))
