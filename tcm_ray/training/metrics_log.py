"""metrics.jsonl: one row for a stretch of steps, and each step once however often the run resumes."""

import json
import threading
import time

import numpy as np
import torch

from tcm_ray.evaluation import records
from tcm_ray.evaluation.records import Row
from tcm_ray.io import storage
from tcm_ray.method.objectives import Objective
from tcm_ray.method.times import T_MAX, T_MIN
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training.background import Background
from tcm_ray.training.step import StepResult

_LEVEL_EDGES = np.geomspace(T_MIN, T_MAX, 17)
_LEVEL_NAMES = [f"{t:.3g}" for t in np.sqrt(_LEVEL_EDGES[1:] * _LEVEL_EDGES[:-1])]
_WRITE_INTERVAL_SECONDS = 5
_UPLOADED_BYTES_A_SECOND = 10_000


def summarise(outcomes: list[StepResult], objective: Objective, group: ProcessGroup) -> Row:
    """Means over the steps that were not skipped. This is where the host waits for the device."""
    norms = torch.stack([outcome.gradient_norm for outcome in outcomes]).cpu().double().numpy()
    applied = np.isfinite(norms)
    kept = applied.repeat([len(outcome.t) for outcome in outcomes])
    losses = torch.cat([outcome.row_losses for outcome in outcomes]).cpu().double().numpy()[kept]
    t, boundary, weights = (np.concatenate(parts)[kept] for parts in zip(*(o[1:4] for o in outcomes), strict=True))
    # A column for each noise level, and a last one for boundary rows.
    columns = np.where(boundary, len(_LEVEL_NAMES), np.digitize(t, _LEVEL_EDGES[1:-1]))
    table = [np.bincount(columns, values, len(_LEVEL_EDGES)) for values in (None, losses, losses * weights)]
    counts, sums, weighted = group.sum(torch.tensor(np.array(table, np.float64))).numpy()

    def mean(total: float, count: float | np.integer) -> float | None:
        return float(total / count) if count and np.isfinite(total) else None

    row: Row = {"loss": mean(weighted.sum(), applied.sum())}
    if objective.sampler == "consistency":
        row["consistency_loss"] = mean(sums[:-1].sum(), counts[:-1].sum())
    if objective.truncation:
        row["boundary_loss"] = mean(sums[-1], counts[-1])
    levels = {name: mean(total, count) for name, total, count in zip(_LEVEL_NAMES, sums, counts, strict=False)}
    return row | {
        "gradient_norm": mean(norms[applied].sum(), applied.sum()),
        "skipped_steps": int((~applied).sum()),
        "loss_by_time": {name: float(f"{loss:.4g}") for name, loss in levels.items() if loss is not None},
    }


class MetricsLog:
    """Every worker keeps the rows; only the leader's are written.

    A local file is appended to. An object in S3 cannot be, so it is replaced less often as it grows.
    """

    def __init__(self, folder: str, resumed_step: int, group: ProcessGroup) -> None:
        self.rows = [row for row in group.on_leader(records.read_rows, folder) if row["step"] <= resumed_step]
        self._location = storage.join(folder, records.METRICS)
        self._writes = group.is_leader
        self._lines = list(map(_line, self.rows))
        self._settled_lines = 0  # all that are in the file but the last, which may still be extended
        self._settled_bytes = 0
        self._writer = Background()
        self._writing = threading.Lock()
        self._due = time.monotonic() + _WRITE_INTERVAL_SECONDS

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._lines.append(_line(row))
        if not self._writer.busy and time.monotonic() > self._due:
            self._writer.start(self.write)

    def extend_last(self, entries: Row) -> None:
        self.rows[-1] = self.rows[-1] | entries
        self._lines[-1] = _line(self.rows[-1])

    def write(self) -> None:
        with self._writing:
            is_remote = storage.is_remote(self._location)
            if self._writes:
                self._store(is_remote)
            wait = self._settled_bytes / _UPLOADED_BYTES_A_SECOND if is_remote else 0
            self._due = time.monotonic() + max(wait, _WRITE_INTERVAL_SECONDS)

    def finish_writing(self) -> None:
        self._writer.wait()

    def _store(self, is_remote: bool) -> None:
        if is_remote or not self._settled_lines or (storage.size(self._location) or 0) < self._settled_bytes:
            self._settled_lines = self._settled_bytes = 0
            lines = self._lines[:]
            storage.write(self._location, b"".join(lines))
        else:
            lines = self._lines[self._settled_lines :]
            storage.write_from(self._location, self._settled_bytes, b"".join(lines))
        self._settled_lines += len(lines[:-1])
        self._settled_bytes += sum(map(len, lines[:-1]))


def _line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
