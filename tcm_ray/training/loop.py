"""The training loop of every stage."""

import contextlib
import copy
import time
from collections.abc import Sequence

import torch

from tcm_ray import model_folder, storage
from tcm_ray.config import Config
from tcm_ray.data.loader import batches
from tcm_ray.data.shards import Shards
from tcm_ray.errors import DivergedError, StoppedError
from tcm_ray.generator import Generator
from tcm_ray.networks import registry
from tcm_ray.team import Team
from tcm_ray.training import health, journal, resources
from tcm_ray.training.checkpoints import Checkpoints
from tcm_ray.training.events import Channel, Finished, Logged, Note, Progress
from tcm_ray.training.judge import Judge
from tcm_ray.training.plan import FINISHED, Completion, Plan, finished_steps, make_plan, starting_model
from tcm_ray.training.step import Outcome, Stepper

_PROGRESS_INTERVAL_SECONDS = 0.25


def train(configs: Sequence[Config], team: Team, channel: Channel) -> None:
    """Trains the stages in turn, each from its newest checkpoint. Every member of the team calls this."""
    for config in configs:
        if (team.on_leader(finished_steps, config.folder) or 0) < config.max_steps:
            StageRun(config, team, channel).run()


def make_stepper(plan: Plan, team: Team) -> Stepper:
    config, model = plan.config, starting_model(plan.config)
    student = model_folder.load(model)[1] if model else registry.fresh(plan.info.backbone, config.seed)
    frozen = copy.deepcopy(student) if config.stage == "stage2" or config.distill else None
    return Stepper(config, student, frozen, team, plan.first_step, plan.first_gap)


class StageRun:
    def __init__(self, config: Config, team: Team, channel: Channel) -> None:
        assert config.data is not None
        self.config, self.team, self.channel = config, team, channel
        self.shards = Shards(config.data, config.cache_gb)
        self.plan = make_plan(config, self.shards.manifest)
        team.on_leader(self.plan.check_resumable)
        self.stepper = make_stepper(self.plan, team)
        self.health = health.Health(config, self.shards.manifest, self._probe())
        self.checkpoints = Checkpoints(config.folder, team.on_leader(self.plan.identity), self.stepper.state)
        self.step = self.checkpoints.restore(self._note)
        self.last_step = max(config.max_steps, self.step)
        self.journal = journal.Journal(config.folder, self.step, team)
        self.judge = Judge(self.plan, self.stepper, self.shards, channel)
        self._outcomes: list[Outcome] = []
        self._logged_at = self._saved_at = self._told_at = time.monotonic()

    def _note(self, text: str) -> None:
        self.channel.tell(Note(f"{self.config.stage}: {text}"))

    def run(self) -> None:
        config, team, stepper = self.config, self.team, self.stepper
        self._note(
            (f"resuming at step {self.step:,}" if self.step else "starting")
            + f" with {resources.parameter_count(stepper.state.network):,} parameters, {team.size} × "
            f"{team.device.type}, {stepper.precision}, batch {config.batch} in passes of up to {stepper.micro_batch}"
        )
        team.on_leader(storage.remove, storage.join(config.folder, FINISHED))
        if (
            self.step
            and self._evaluation_due()
            and not (self.journal.rows and self.judge.metric in self.journal.rows[-1])
        ):
            self._evaluate()  # the checkpoint was saved, but its evaluation was cut off
        try:
            self._take_steps()
        except DivergedError:
            self.checkpoints.wait()
            team.each(self.journal.write)
            raise
        self.judge.draw_neighbours()
        team.on_leader(Completion(steps=self.step).write, storage.join(config.folder, FINISHED))
        self.channel.tell(Finished(config))

    def _take_steps(self) -> None:
        config, team = self.config, self.team
        first = self.plan.first_step + self.step
        # The leader's wishes travel while the next step runs, so that nobody waits for them.
        wishes = team.start_sum(torch.zeros(2))
        self._logged_at = time.monotonic()
        self._tell_progress()
        with contextlib.closing(batches(self.shards, config.batch, config.seed, first, team.rank, team.size)) as stream:
            while self.step < self.last_step:
                self._outcomes.append(self.stepper(self.step, next(stream)))
                self.step += 1
                stop, overdue = wishes().bool().tolist()
                self._after_step(save=stop or overdue)
                if stop and self.step < self.last_step:
                    self.checkpoints.wait()
                    raise StoppedError(f"{config.stage}: saved at step {self.step:,}; the same command resumes")
                overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes
                wishes = team.start_sum(torch.tensor([self.channel.wants_stop(), overdue and team.leads]).float())
        wishes()

    def _evaluation_due(self) -> bool:
        return self.step % self.config.eval_every == 0 or self.step == self.last_step

    def _after_step(self, save: bool) -> None:
        config = self.config
        evaluate = self._evaluation_due()
        save = save or evaluate or self.step % config.checkpoint_every == 0
        if time.monotonic() - self._told_at > _PROGRESS_INTERVAL_SECONDS or self.step == self.last_step:
            self._tell_progress()
        if not save and self.step % config.log_every:
            return
        self._log()
        self.health.check_skips(self.journal.rows, final=self.step == self.last_step)
        if save:
            self.journal.extend_last(self.health.check_samples(self.journal.rows, *self._probe()))
            self.checkpoints.save(self.step, before_commit=self.journal.write)
            self._saved_at = time.monotonic()
        if evaluate:
            self.checkpoints.wait()
            self._evaluate()
        else:
            self.channel.tell(Logged(config, self.journal.rows[-1]))
        self._logged_at = time.monotonic()

    def _tell_progress(self) -> None:
        loss = self.journal.rows[-1]["loss"] if self.journal.rows else None
        note = "" if loss is None else f"loss {loss:.4g}"
        self.channel.tell(Progress(self.config.stage, self.step, self.last_step, "steps", note))
        self._told_at = time.monotonic()

    def _log(self) -> None:
        config, total_step = self.config, self.plan.first_step + self.step
        row = {"step": self.step, "total_step": total_step} | journal.summarise(self._outcomes, config, self.team)
        row["learning_rate"] = self.stepper.state.learning_rate(total_step - 1)
        if config.stage != "pretrain":
            row["gap"] = self.stepper.gap(self.step - 1)
        row["images_per_second"] = len(self._outcomes) * config.batch / (time.monotonic() - self._logged_at)
        self.journal.add(row)
        self._outcomes = []

    def _probe(self) -> tuple[float, float]:
        generator = Generator(self.plan.info, self.stepper.state.network)
        return self.team.on_leader(health.probe, generator, min(max(self.config.batch // 2, 8), 32))

    def _evaluate(self) -> None:
        entries, pictures = self.judge.evaluate(self.step)
        if not self.journal.rows or self.journal.rows[-1]["step"] != self.step:  # metrics.jsonl was removed
            total_step = self.plan.first_step + self.step
            self.journal.add({"step": self.step, "total_step": total_step, "loss": None, "loss_by_time": {}})
        self.journal.extend_last(entries)
        self.team.each(self.journal.write)
        metric = self.judge.metric
        self._note(f"step {self.step:,}: {metric} {entries[metric]:.4g}")
        self.channel.tell(Logged(self.config, self.journal.rows[-1], pictures))
