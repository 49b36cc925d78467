"""The units of a study's work. Each runs on any process group, and one that has finished is not done again."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from tcm_ray.config.sections import FeatureName, StageConfig
from tcm_ray.data.shards import Shards
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.evaluation.features import extractor
from tcm_ray.evaluation.scorer import Scorer
from tcm_ray.io import storage
from tcm_ray.io.documents import Document
from tcm_ray.models import model_folder
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.generator import Generator
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training import checks, loop, run_folder
from tcm_ray.training.events import Events, Note
from tcm_ray.training.plan import make_plan
from tcm_ray.training.residuals import TIMES, residuals

_OUTCOME = "outcome.json"
_PROBED_IMAGES = 32


class RunScores(Document):
    """outcome.json. `scores` are the best generator's on fresh seeds, by number of calls and then by metric."""

    identity: dict[str, Any]
    failure: str | None = None
    curve: dict[int, float]  # the score that chooses, by step
    scores: dict[int, dict[str, float]]

    @property
    def best(self) -> float:
        return math.inf if self.failure else min(self.curve.values())


@dataclass(frozen=True)
class Scoring:
    """How a study's reported scores are taken."""

    config: StageConfig
    second_features: FeatureName
    second_weights: str | None
    samples: int

    def scorer(self, group: ProcessGroup, events: Events) -> Scorer:
        config = self.config
        spaces = [(config.features, config.feature_weights), (self.second_features, self.second_weights)]
        extractors = [extractor(name, weights, group.device) for name, weights in spaces]
        return Scorer(Shards(config.data or "", config.cache_gb), extractors, group, on_progress=events.progress)

    def identities(self, group: ProcessGroup, events: Events) -> dict[str, str]:
        """Each metric's extractor. This also computes the references that all runs share."""
        return {features.metric: features.identity for features in self.scorer(group, events).extractors}


def train_and_score(
    config: StageConfig, preset: str, scoring: Scoring, group: ProcessGroup, events: Events
) -> RunScores:
    """Trains one stage and scores it, unless that has been done."""
    plan = group.on_leader(make_plan, config, Shards(config.data or "").manifest)
    group.on_leader(checks.check_resumable, plan)
    scorer = scoring.scorer(group, events)
    location = storage.join(config.folder, _OUTCOME)
    identity = plan.identity() | {"steps": config.max_steps, "samples": scoring.samples}
    identity |= {"mid_time": config.second_time, "extractors": [features.identity for features in scorer.extractors]}
    stored = group.on_leader(lambda: RunScores.read(location) if storage.exists(location) else None)
    if stored and stored.identity == json.loads(json.dumps(identity)):
        return stored
    events.emit(Note(f"study: {config.stage} of {storage.name(config.run)}"))
    group.on_leader(run_folder.write_record, plan.config, preset)
    failure = None
    scores = {}
    try:
        loop.train([config], group, events)
    except DivergedError as error:
        failure = str(error).removeprefix(f"{config.stage}: ").partition(";")[0]
    else:
        generator = Generator.load(generator_of(config), group.device)
        for calls in [generator.info.usual_steps] if generator.info.is_diffusion else [1, 2]:
            score = scorer.of_generator(generator, scoring.samples, calls)
            scores[calls] = {features.metric: score[features.metric] for features in scorer.extractors}
    rows = group.on_leader(records.read_rows, config.folder)
    curve = {row["step"]: row[scorer.metric] for row in rows if scorer.metric in row}
    outcome = RunScores(identity=identity, failure=failure, curve=curve, scores=scores)
    group.on_leader(outcome.write, location)
    return outcome


def generator_of(config: StageConfig) -> str:
    """Where a run's best model is."""
    return run_folder.generator_of(config.folder)


def rounding(config: StageConfig, group: ProcessGroup, events: Events) -> list[dict[str, float]]:
    """For each time, medians of the starting model's residual and of the error that plain bfloat16 adds to it."""
    info, backbone = model_folder.load(config.init or "")
    network = Denoiser(backbone.to(group.device), info.preconditioner)
    shards = Shards(config.data or "")
    real = shards.rows(0, min(_PROBED_IMAGES, shards.manifest.count))
    exact, rounded = (residuals(config, network, None, real, config.gap_min, way) for way in ("float32", "bfloat16"))
    columns = {
        "residual": exact.norm(dim=2),
        "error": (rounded - exact).norm(dim=2),
        "cosine": F.cosine_similarity(rounded, exact, dim=2, eps=1e-30),
    }
    return [{"t": t} | {name: rows[i].median().item() for name, rows in columns.items()} for i, t in enumerate(TIMES)]
