"""The training loop of every stage."""

import contextlib
import time
from collections.abc import Sequence

import torch

from tcm_ray.config.sections import StageConfig
from tcm_ray.data.loader import batches
from tcm_ray.data.shards import Shards
from tcm_ray.errors import DivergedError, StoppedError, TcmError
from tcm_ray.io import storage
from tcm_ray.models import building, model_folder
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.generator import Generator
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training import health, metrics_log, resources
from tcm_ray.training.checkpoints import Checkpoints
from tcm_ray.training.evaluator import Evaluator
from tcm_ray.training.events import Events, Finished, Logged, Note, Progress
from tcm_ray.training.opening import Opening
from tcm_ray.training.plan import Plan, make_plan
from tcm_ray.training.run_folder import FINISHED, Completion, finished_steps
from tcm_ray.training.step import Stepper, StepResult

_PROGRESS_INTERVAL_SECONDS = 0.25
_RESERVED_COPIES = 20  # of the weights: three checkpoints, and the generators


def train(configs: Sequence[StageConfig], group: ProcessGroup, events: Events, opening: Opening | None = None) -> None:
    """Trains the stages in turn, each from its newest checkpoint. Every worker calls this."""
    if opening and not group.on_leader(opening.is_pending):
        opening = None
    for config in configs:
        if opening or (group.on_leader(finished_steps, config.folder) or 0) < config.max_steps:
            StageRun(config, group, events, opening).run()
        opening = None


def make_stepper(plan: Plan, group: ProcessGroup) -> Stepper:
    """Loads or builds a stage's networks."""
    config = plan.config
    student = model_folder.load(plan.model)[1] if plan.model else building.fresh(plan.info.backbone, config.seed)
    frozen = None
    if config.objective.keeps_start and plan.start:
        frozen = Denoiser(building.copy_of(student), plan.start.preconditioner)
    return Stepper(config, Denoiser(student, plan.info.preconditioner), frozen, group, plan.first_step, plan.first_gap)


class StageRun:
    """One stage, from its newest checkpoint to its end."""

    def __init__(self, config: StageConfig, group: ProcessGroup, events: Events, opening: Opening | None) -> None:
        assert config.data is not None
        self.group = group
        self.events = events
        self.shards = Shards(config.data, config.cache_gb)
        afresh = opening is not None and config.stage in opening.discarded
        self.plan = group.on_leader(make_plan, config, self.shards.manifest, None, opening and opening.model, afresh)
        self.config = self.plan.config
        group.on_leader(self.plan.check_resumable)
        self.stepper = make_stepper(self.plan, group)
        self.shards.leave_room(4 * _RESERVED_COPIES * resources.parameter_count(self.stepper.state.network))
        self.health = health.Health(config, self.shards.manifest, self._probe())
        self.checkpoints = Checkpoints(config.folder, group.on_leader(self.plan.identity), self.stepper.state)
        self.evaluator = Evaluator(self.plan, self.stepper, self.shards, events)
        self.step = 0 if afresh else self.checkpoints.restore(self._note)
        if opening:
            group.on_leader(opening.apply, config)
        self.last_step = max(config.max_steps, self.step)
        self.metrics = metrics_log.MetricsLog(config.folder, self.step, group)
        self._results: list[StepResult] = []
        self._logged_at = self._saved_at = self._emitted_at = time.monotonic()

    def _note(self, text: str) -> None:
        self.events.emit(Note(f"{self.config.stage}: {text}"))

    def run(self) -> None:
        config = self.config
        group = self.group
        stepper = self.stepper
        self._note(
            (f"resuming at step {self.step:,}" if self.step else "starting")
            + f" with {resources.parameter_count(stepper.state.network):,} parameters, {group.size} × "
            f"{group.device.type}, {stepper.precision}, batch {config.batch} in passes of up to {stepper.micro_batch}"
        )
        group.on_leader(storage.remove, storage.join(config.folder, FINISHED))
        if (
            self.step
            and self._evaluation_due()
            and not (self.metrics.rows and self.evaluator.metric in self.metrics.rows[-1])
        ):
            self._evaluate()  # the checkpoint was saved, but its evaluation was cut off
        try:
            self._take_steps()
        except DivergedError:
            self.checkpoints.wait()
            group.each(self.metrics.write)
            raise
        finally:  # no upload may outlive the lease
            with contextlib.suppress(TcmError):
                self.checkpoints.finish_upload()
                self.metrics.finish_writing()
        self.evaluator.draw_neighbours()
        group.on_leader(Completion(steps=self.step).write, storage.join(config.folder, FINISHED))
        self.events.emit(Finished(config))

    def _take_steps(self) -> None:
        config = self.config
        group = self.group
        first = self.plan.first_step + self.step
        # The leader's requests travel while the next step runs, so that nobody waits for them.
        requests = group.start_sum(torch.zeros(2))
        self._logged_at = time.monotonic()
        self._emit_progress()
        with contextlib.closing(
            batches(self.shards, config.batch, config.seed, first, group.rank, group.size)
        ) as stream:
            while self.step < self.last_step:
                self._results.append(self.stepper(self.step, next(stream)))
                self.step += 1
                stop, overdue = requests().bool().tolist()
                self._after_step(save=stop or overdue)
                if stop and self.step < self.last_step:
                    self.checkpoints.wait()
                    raise StoppedError(f"{config.stage}: saved at step {self.step:,}; the same command resumes")
                overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes
                requests = group.start_sum(
                    torch.tensor([self.events.stop_requested(), overdue and group.is_leader]).float()
                )
        requests()

    def _evaluation_due(self) -> bool:
        return self.step % self.config.eval_every == 0 or self.step == self.last_step

    def _after_step(self, save: bool) -> None:
        config = self.config
        evaluate = self._evaluation_due()
        save = save or evaluate or self.step % config.checkpoint_every == 0
        if time.monotonic() - self._emitted_at > _PROGRESS_INTERVAL_SECONDS or self.step == self.last_step:
            self._emit_progress()
        if not save and self.step % config.log_every:
            return
        self._log()
        self.health.check_skips(self.metrics.rows, final=self.step == self.last_step)
        if save:
            self.metrics.extend_last(self.health.check_samples(self.metrics.rows, *self._probe()))
            self.checkpoints.save(self.step, before_commit=self.metrics.write)
            self._saved_at = time.monotonic()
        if evaluate:
            self.checkpoints.wait()
            self._evaluate()
        else:
            self.events.emit(Logged(config, self.metrics.rows[-1]))
        self._logged_at = time.monotonic()

    def _emit_progress(self) -> None:
        loss = self.metrics.rows[-1]["loss"] if self.metrics.rows else None
        note = "" if loss is None else f"loss {loss:.4g}"
        self.events.emit(Progress(self.config.stage, self.step, self.last_step, "steps", note))
        self._emitted_at = time.monotonic()

    def _log(self) -> None:
        config = self.config
        total_step = self.plan.first_step + self.step
        row = {"step": self.step, "total_step": total_step} | metrics_log.summarise(
            self._results, self.stepper.objective, self.group
        )
        row["learning_rate"] = self.stepper.state.learning_rate(self.step - 1, total_step - 1)
        if gap := self.stepper.gap(self.step - 1):
            row["gap"] = gap
        row["images_per_second"] = len(self._results) * config.batch / (time.monotonic() - self._logged_at)
        self.metrics.add(row)
        self._results = []

    def _probe(self) -> tuple[float, float]:
        generator = Generator(self.plan.info, self.stepper.state.network)
        return self.group.on_leader(health.probe, generator, min(max(self.config.batch // 2, 8), 32))

    def _evaluate(self) -> None:
        entries, pictures = self.evaluator.evaluate(self.step)
        if not self.metrics.rows or self.metrics.rows[-1]["step"] != self.step:  # metrics.jsonl was removed
            total_step = self.plan.first_step + self.step
            self.metrics.add({"step": self.step, "total_step": total_step, "loss": None, "loss_by_time": {}})
        self.metrics.extend_last(entries)
        self.group.each(self.metrics.write)
        metric = self.evaluator.metric
        self._note(f"step {self.step:,}: {metric} {entries[metric]:.4g}")
        self.events.emit(Logged(self.config, self.metrics.rows[-1], pictures))
