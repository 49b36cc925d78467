"""`tcm evaluate` as a value that any process group can run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tcm_ray.config.sections import FeatureName, SamplingPrecision
from tcm_ray.data.shards import Shards
from tcm_ray.errors import TcmError
from tcm_ray.evaluation.features import extractor
from tcm_ray.evaluation.scorer import CHOOSING_SEEDS, Score, Scorer
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.runtime.hardware import keep_freed_memory

_LOWEST_MID_TIME = 0.2
_HIGHEST_MID_TIME = 16.0
_MID_TIMES = 8


@dataclass(frozen=True)
class Evaluation:
    """What to score, against what, and how."""

    subject: str  # a generator folder, or shards of the images to score
    is_model: bool
    real: str  # shards, or a published reference
    real_is_shards: bool
    features: tuple[FeatureName, ...]
    feature_weights: str | None  # of the first
    samples: int
    steps: int | None = None
    first_seed: int = 0
    repeats: int = 1
    dfid_times: tuple[float, ...] = ()
    search_mid_time: bool = False
    precision: SamplingPrecision = "float32"
    feature_precision: SamplingPrecision = "float32"
    compile: bool = False

    def run(self, group: ProcessGroup, on_progress: Callable[[str, int, int], None] = lambda *progress: None) -> Score:
        keep_freed_memory()
        weights = [self.feature_weights, *[None] * len(self.features)]
        extractors = [extractor(name, own, group.device) for name, own in zip(self.features, weights, strict=False)]
        extractors = [features.compiled() if self.compile else features for features in extractors]
        extractors = [features.in_precision(self.feature_precision, group.device) for features in extractors]
        real = Shards(self.real) if self.real_is_shards else self.real
        scorer = Scorer(real, extractors, group, all_metrics=True, on_progress=on_progress)
        if not self.is_model:
            shards = Shards(self.subject)
            return scorer.of_images(lambda start, stop: shards.rows(start, stop).images, self.samples)
        revision = group.on_leader(model_folder.revision, self.subject)
        generator = Generator.load(self.subject, group.device, self.precision, self.compile)
        extras: Score = {}
        if self.search_mid_time:
            extras["mid_time_search"] = self._search(generator, Scorer(real, extractors[:1], group, False, on_progress))
            group.on_leader(self._store, generator.info, revision)
        firsts = [self.first_seed + repeat * self.samples for repeat in range(self.repeats)]
        scores = [scorer.of_generator(generator, self.samples, self.steps, first) for first in firsts]
        if self.dfid_times:
            extras[f"denoising_{scorer.metric}"] = {
                f"{t:g}": scorer.of_denoising(generator, t, self.samples, self.first_seed) for t in self.dfid_times
            }
        return _combined(scores) | extras

    def _search(self, generator: Generator, scorer: Scorer) -> dict[str, float]:
        """Tries mid times from t′ up, and leaves the best in the generator."""
        info = generator.info
        lowest = generator.info.t_prime or _LOWEST_MID_TIME
        highest = max(lowest, min(_HIGHEST_MID_TIME, generator.denoiser.time_range.highest))
        grid = np.geomspace(lowest, highest, _MID_TIMES)[1:].round(3).clip(lowest, highest)
        found = {}
        for mid_time in sorted({info.mid_time, lowest, *grid.tolist()}):
            generator.info = info.changed(mid_time=mid_time)
            found[mid_time] = scorer.of_generator(generator, self.samples, 2, CHOOSING_SEEDS)[scorer.metric]
        generator.info = info.changed(mid_time=min(found, key=found.__getitem__))
        return {f"{mid_time:g}": value for mid_time, value in found.items()}

    def _store(self, info: ModelInfo, revision: tuple[str, ...]) -> None:
        if model_folder.revision(self.subject) != revision:
            raise TcmError(f"{self.subject}: was replaced during the search, so no mid time was stored; search again")
        info.write(storage.join(self.subject, model_folder.CONFIG))


def _combined(scores: list[Score]) -> Score:
    """Each figure's mean over repeats, and its deviation under `NAME_std`."""
    if len(scores) == 1:
        return scores[0]
    combined: dict[str, Any] = {}
    for name, value in scores[0].items():
        values = [score[name] for score in scores]
        combined[name] = statistics.fmean(values) if isinstance(value, float) else value
        if isinstance(value, float) and not name.endswith("_std"):
            combined[f"{name}_std"] = statistics.stdev(values)
    return combined | {"seeds": [scores[0]["seeds"][0], scores[-1]["seeds"][1]], "repeats": scores}
