"""Evaluation during training: scores the averages, draws pictures, and keeps the best and the last generator."""

import numpy as np

from tcm_ray.data.shards import Shards
from tcm_ray.evaluation import neighbours, records
from tcm_ray.evaluation.features import extractor
from tcm_ray.evaluation.records import Row
from tcm_ray.evaluation.scorer import CHOOSING_SEEDS, Scorer
from tcm_ray.io import pictures, storage
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.training import commits
from tcm_ray.training.events import Events, Note
from tcm_ray.training.plan import Plan
from tcm_ray.training.step import Stepper

_GRID_IMAGES = 64
_NEAREST_SAMPLES = 8


class Evaluator:
    """Every worker makes the same calls."""

    def __init__(self, plan: Plan, stepper: Stepper, shards: Shards, events: Events) -> None:
        self._plan = plan
        self._stepper = stepper
        self._shards = shards
        self._events = events
        self._config = plan.config
        self._group = stepper.group
        features = extractor(self._config.features, self._config.feature_weights, self._group.device)
        uncached = Shards(shards.folder)  # the cache is for this worker's own lanes
        self._scorer = Scorer(uncached, [features], self._group, on_progress=events.progress)
        self.metric = features.metric
        if self.metric == "fd_inception":
            events.emit(Note("these are not the standard Inception weights: the score is fd_inception, not FID"))

    def _place(self, *names: str) -> str:
        return storage.join(self._config.folder, *names)

    def evaluate(self, step: int) -> tuple[Row, tuple[str, ...]]:
        """Returns the entries for the step's row, and where its pictures are."""
        config = self._config
        scorer = self._scorer
        generator, scores = self._best_average(step)
        row: Row = {self.metric: min(scores.values())} | ({"by_average": scores} if len(scores) > 1 else {})
        if config.dfid_times and not generator.info.is_diffusion:
            count = config.eval_samples
            row["denoising"] = {
                f"{t:g}": scorer.of_denoising(generator, t, count, CHOOSING_SEEDS) for t in config.dfid_times
            }
        wins = self._beats_best(generator.info, step)
        return row | {"eval_samples": config.eval_samples}, self._group.on_leader(self._publish, generator, step, wins)

    def _beats_best(self, info: ModelInfo, step: int) -> bool:
        """A best that was scored in another way is scored again, so that like is compared with like."""
        folder = self._place(commits.FOLDER, "best")
        best = self._group.on_leader(
            lambda: model_folder.read_info(folder) if model_folder.holds_model(folder) else None
        )
        assert info.score is not None
        if not best or not best.score or best.score["stage_step"] >= step:
            return True
        score = best.score
        if any(score[name] != info.score[name] for name in ("samples", "extractor")):
            rival = Generator.load(folder, self._group.device)
            chosen = {name: score[name] for name in ("stage_step", "average_rate")}
            score = self._scorer.of_generator(rival, self._config.eval_samples, first_seed=CHOOSING_SEEDS) | chosen
        if (current := best.changed(score=score, mid_time=info.mid_time)) != best:
            self._group.on_leader(current.write, storage.join(folder, model_folder.CONFIG))
        return info.score[self.metric] < score[self.metric]

    def _best_average(self, step: int) -> tuple[Generator, dict[str, float]]:
        plan = self._plan
        config = self._config
        stepper = self._stepper
        info = plan.info.changed(step=plan.first_step + step, gap=stepper.gap(step - 1))
        best = None
        scores = dict[str, float]()
        for index, rate in enumerate(config.average_rates):
            generator = Generator(info, stepper.state.averaged_network(index))
            score = self._scorer.of_generator(generator, config.eval_samples, first_seed=CHOOSING_SEEDS)
            if not scores or score[self.metric] < min(scores.values()):
                best = generator
                best.info = info.changed(score=score | {"stage_step": step, "average_rate": rate})
            scores[f"{rate:g}"] = score[self.metric]
        assert best is not None
        return best, scores

    def _publish(self, generator: Generator, step: int, wins: bool) -> tuple[str, ...]:
        """A last step between two scheduled evaluations competes for `generator/` but leaves no trace in the contest,
        so a run that is extended later ends as if it had never stopped."""
        config = self._config
        info = generator.info
        grids = {}
        for calls in [info.usual_steps] if info.is_diffusion else [1, 2]:
            images = generator.sample(range(min(_GRID_IMAGES, config.eval_samples)), calls)
            grids[records.grid_location(config.folder, step, calls)] = pictures.png(pictures.grid(images))
        for location, content in grids.items():
            storage.write(location, content)
        last = self._place(records.LAST)
        scheduled_best = self._place(commits.FOLDER, "best")
        model_folder.save(last, info, generator.network.tensors())
        if wins and step % config.eval_every == 0:
            model_folder.copy(last, scheduled_best)
        model_folder.copy(last if wins else scheduled_best, self._place(records.GENERATOR))
        return tuple(grids)

    def draw_neighbours(self) -> None:
        def sample() -> np.ndarray:
            return Generator.load(self._place(records.GENERATOR), self._group.device).sample(range(_NEAREST_SAMPLES))

        samples = self._group.on_leader(sample)
        rows = np.concatenate([samples[None], neighbours.nearest(samples, self._shards, self._group).swapaxes(0, 1)])
        picture = pictures.png(pictures.grid(np.concatenate(rows), columns=len(samples)))
        self._group.on_leader(storage.write, self._place(records.NEAREST), picture)
