"""Where a stage keeps its results, for those who write them and those who read them."""

import json
from typing import Any

from tcm_ray.errors import TcmError
from tcm_ray.io import storage

GENERATOR, LAST, METRICS, REPORT = "generator", "last", "metrics.jsonl", "report.html"
NEAREST = "pictures/nearest.png"

Row = dict[str, Any]


def grid_location(folder: str, step: int, calls: int) -> str:
    return storage.join(folder, "pictures", f"step-{step:07d}-calls-{calls}.png")


def read_rows(folder: str) -> list[Row]:
    location = storage.join(folder, METRICS)
    try:
        return list(map(json.loads, storage.read(location).splitlines())) if storage.exists(location) else []
    except json.JSONDecodeError as error:
        raise TcmError(f"{location}: damaged ({error}); repair or remove it") from error
