"""sweep.json: the sweep's whole history as plain data. Tune's searcher and scheduler are rebuilt from it on resume."""

import math
from typing import Any, Literal

from pydantic import Field

from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.documents import Document, Record
from tcm_ray.tuning.space import Point

FOLDER = "sweep"
NAME = "sweep.json"
STAGE = "stage2"  # whose settings are swept


class Trial(Record):
    """One point of a sweep, and how it did."""

    number: int
    point: Point
    state: Literal["running", "finished", "stopped", "diverged"] = "running"
    steps: int = 0
    scores: dict[int, float] = Field(default_factory=dict)  # by step

    @property
    def best(self) -> float:
        return math.inf if self.state == "diverged" else min(self.scores.values(), default=math.inf)

    def __str__(self) -> str:
        return f"trial {self.number} ({', '.join(f'{name} {value}' for name, value in self.point.items())})"


class SweepRecord(Document):
    """sweep.json."""

    identity: dict[str, Any]  # what must stay the same for the sweep to be resumed
    metric: str | None = None
    starting_score: float | None = None  # of the model that every trial starts from
    trials: tuple[Trial, ...] = ()
    rescored: dict[int, float] = Field(default_factory=dict)  # the finalists, on fresh seeds


class TrialHistory:
    """A sweep's record, which is stored at every change."""

    def __init__(self, run: str) -> None:
        self.folder = storage.join(run, FOLDER)
        self.location = storage.join(self.folder, NAME)
        self.record = SweepRecord.read(self.location) if storage.exists(self.location) else SweepRecord(identity={})

    def claim(self, identity: dict[str, Any]) -> None:
        before = self.record.identity if self.record.trials else {}
        changed = [name for name, value in before.items() if identity.get(name, value) != value]
        if changed:
            raise TcmError(
                f"{self.folder}: cannot be resumed with another {', '.join(changed)}. "
                "Use a new --run, or --restart to discard this sweep"
            )
        self.update(identity=identity, **({} if before else {"starting_score": None}))

    def update(self, **changes: Any) -> None:
        self.record = self.record.changed(**changes)
        self.record.write(self.location)

    def add(self, trial: Trial) -> None:
        trials = self.record.trials
        self.update(trials=(*trials[: trial.number], trial, *trials[trial.number + 1 :]), rescored={})

    def trial_run(self, number: int) -> str:
        return storage.join(self.folder, "trials", f"{number:03d}")
