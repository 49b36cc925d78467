"""metrics.jsonl: one row for a stretch of steps, and each step once however often the run resumes."""

import json
import threading
import time

import numpy as np
import torch

from tcm_ray.config.sections import T_MAX, T_MIN, StageConfig
from tcm_ray.evaluation import records
from tcm_ray.evaluation.records import Row
from tcm_ray.io import storage
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training.background import Background
from tcm_ray.training.step import StepResult

_LEVEL_EDGES = np.geomspace(T_MIN, T_MAX, 17)
_LEVEL_NAMES = [f"{t:.3g}" for t in np.sqrt(_LEVEL_EDGES[1:] * _LEVEL_EDGES[:-1])]
_WRITE_INTERVAL_SECONDS = 5


def summarise(outcomes: list[StepResult], config: StageConfig, group: ProcessGroup) -> Row:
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
    if config.stage != "pretrain":
        row["consistency_loss"] = mean(sums[:-1].sum(), counts[:-1].sum())
    if config.stage == "stage2":
        row["boundary_loss"] = mean(sums[-1], counts[-1])
    levels = {name: mean(total, count) for name, total, count in zip(_LEVEL_NAMES, sums, counts, strict=False)}
    return row | {
        "gradient_norm": mean(norms[applied].sum(), applied.sum()),
        "skipped_steps": int((~applied).sum()),
        "loss_by_time": {name: float(f"{loss:.4g}") for name, loss in levels.items() if loss is not None},
    }


class MetricsLog:
    """Every member keeps the rows; only the leader's are written."""

    def __init__(self, folder: str, resumed_step: int, group: ProcessGroup) -> None:
        self._location, self._writes = storage.join(folder, records.METRICS), group.is_leader
        self.rows = [row for row in group.on_leader(records.read_rows, folder) if row["step"] <= resumed_step]
        self._lines = list(map(json.dumps, self.rows))
        self._writer, self._writing, self._written = Background(), threading.Lock(), time.monotonic()

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._lines.append(json.dumps(row))
        if not self._writer.busy and time.monotonic() - self._written > _WRITE_INTERVAL_SECONDS:
            self._writer.start(self.write)

    def extend_last(self, entries: Row) -> None:
        self.rows[-1] = self.rows[-1] | entries
        self._lines[-1] = json.dumps(self.rows[-1])

    def write(self) -> None:
        with self._writing:
            if self._writes:
                storage.write(self._location, "".join(f"{line}\n" for line in list(self._lines)).encode())
            self._written = time.monotonic()
