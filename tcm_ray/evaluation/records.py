"""Where a stage keeps its results, for those who write them and those who read them."""

import contextlib
import json
from typing import Any

from tcm_ray.errors import TcmError
from tcm_ray.io import storage

GENERATOR = "generator"
LAST = "last"
METRICS = "metrics.jsonl"
REPORT = "report.html"
NEAREST = "pictures/nearest.png"

Row = dict[str, Any]


def grid_location(folder: str, step: int, calls: int) -> str:
    """Where the grid of samples of a step is."""
    return storage.join(folder, "pictures", f"step-{step:07d}-calls-{calls}.png")


def read_rows(folder: str) -> list[Row]:
    """Reads a stage's metrics.jsonl; without one there are no rows."""
    location = storage.join(folder, METRICS)
    *lines, last = storage.read(location).split(b"\n") if storage.exists(location) else [b""]
    with contextlib.suppress(ValueError):  # it is cut short where a job was killed as it wrote
        lines += [last] if json.loads(last) else []
    try:
        return list(map(json.loads, lines))
    except ValueError as error:
        raise TcmError(f"{location}: damaged ({error}); repair or remove it") from error
