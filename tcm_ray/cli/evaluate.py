"""`tcm evaluate`."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from tcm_ray.api.evaluating import EvaluateSettings, evaluate
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io.console import show


@dataclass(frozen=True)
class EvaluateOptions(EvaluateSettings):
    """Scores a generator, a diffusion model, or a folder or .npz file of images, against real images."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A generator folder, or images."""
    data: str
    """Shards, anything that `tcm prepare` reads, or a published .npz reference with mu and sigma."""
    json: bool = False
    """Print one JSON object."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(EvaluateOptions, command, arguments)
    score = evaluate(options.model, options.data, progress=True, **keywords(options, EvaluateSettings))
    show(json.dumps(score) if options.json else _table(score))


def _table(score: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}: {shown('', inner)}" for key, inner in value.items())
        spread = f" ± {score[f'{name}_std']:.2g}" if f"{name}_std" in score else ""
        return f"{value:.5g}{spread}" if isinstance(value, float) else str(value)

    names = [name for name in score if name != "repeats" and not name.endswith("_std")]
    return "\n".join(f"{name:<{max(map(len, names))}}  {shown(name, score[name])}" for name in names)
