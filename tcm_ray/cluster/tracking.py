"""Mirrors a stage's metrics, pictures and report to Weights & Biases. metrics.jsonl stays the record."""

import tempfile
import uuid
from typing import Any

from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import TcmError, require
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.training.events import Event, Finished, Logged


class Mirror(Document):
    """wandb.json: which W&B run a stage has, and how far it has been told."""

    run_id: str
    step: int = 0


def check_login() -> None:
    """Refuses to begin a run that could not log."""
    require("wandb", "wandb", "--wandb")
    import wandb

    settings = wandb.setup().settings
    try:
        if settings.mode in ("online", "shared") and not wandb.login():
            raise wandb.Error("not logged in")
    except wandb.Error as error:
        raise TcmError(f"W&B: {str(error).splitlines()[0]}; run `wandb login`, or set WANDB_MODE=offline") from error


class Tracker:
    """Takes a job's events, and passes those of stages with `wandb` on."""

    def __init__(self, group: str) -> None:
        self._group = group
        self._run: Any = None
        self._mirror = Mirror(run_id="")

    def __call__(self, event: Event) -> None:
        if isinstance(event, Logged) and event.config.wandb:
            if self._run is None:
                self._start(event.config, event.row["step"])
            self._log(event.config, event.row, event.pictures)
        elif isinstance(event, Finished) and self._run is not None:
            import wandb

            report = storage.read(storage.join(event.config.run, records.REPORT)).decode()
            self._run.log({"report": wandb.Html(report, inject=False, data_is_not_path=True)})
            self.close()

    def _start(self, config: StageConfig, step: int) -> None:
        import wandb

        location = storage.join(config.folder, "wandb.json")
        self._mirror = Mirror.read(location) if storage.exists(location) else Mirror(run_id=uuid.uuid4().hex[:12])
        self._run = wandb.init(
            project=config.wandb,
            id=self._mirror.run_id,
            resume="allow",
            name=f"{storage.name(config.run)}/{config.stage}",
            group=self._group,
            job_type=config.stage,
            config=vars(config),
            allow_val_change=True,
            dir=None if storage.is_remote(config.run) else config.run,
            settings=wandb.Settings(silent=True, console="off"),
        )
        self._run.define_metric("*", step_metric="step")  # W&B's own step drops whatever is not increasing
        for row in records.read_rows(config.folder):
            if row["step"] < step:
                self._log(config, row, ())

    def _log(self, config: StageConfig, row: records.Row, pictures: tuple[str, ...]) -> None:
        import wandb

        if row["step"] <= self._mirror.step:  # a resumed run repeats its steps exactly
            return
        entries = {name: value for name, value in row.items() if not isinstance(value, dict)}
        for name, group in row.items():
            if isinstance(group, dict):
                entries |= {f"{name}/{key}": value for key, value in group.items()}
        with tempfile.TemporaryDirectory() as folder:
            for location in pictures:
                name = "calls-" + location.rpartition("-")[2]
                storage.copy(location, f"{folder}/{name}")
                entries[f"samples/{name.removesuffix('.png')}"] = wandb.Image(f"{folder}/{name}")
            self._run.log(entries)
        self._mirror = self._mirror.changed(step=row["step"])
        self._mirror.write(storage.join(config.folder, "wandb.json"))

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
            self._run = None
