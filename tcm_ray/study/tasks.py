"""The units of a study's work. Each runs on any team, and one that has finished is not done again."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from tcm_ray import model_folder, storage
from tcm_ray.config import Config, FeatureName
from tcm_ray.data.shards import Shards
from tcm_ray.documents import Document
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.evaluation.features import extractor
from tcm_ray.evaluation.scorer import Scorer
from tcm_ray.generator import Generator
from tcm_ray.team import Team
from tcm_ray.training import loop, schedule
from tcm_ray.training.events import Channel, Note
from tcm_ray.training.residuals import TIMES, residuals

_OUTCOME = "outcome.json"
_PROBED_IMAGES = 32


class Outcome(Document):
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
    config: Config
    second_features: FeatureName
    second_weights: str | None
    samples: int

    def scorer(self, team: Team, channel: Channel) -> Scorer:
        config = self.config
        spaces = [(config.features, config.feature_weights), (self.second_features, self.second_weights)]
        extractors = [extractor(name, weights, team.device) for name, weights in spaces]
        return Scorer(Shards(config.data or "", config.cache_gb), extractors, team, on_progress=channel.progress)

    def identities(self, team: Team, channel: Channel) -> dict[str, str]:
        """Each metric's extractor. This also computes the references that all runs share."""
        return {features.metric: features.identity for features in self.scorer(team, channel).extractors}


def train_and_score(config: Config, preset: str, scoring: Scoring, team: Team, channel: Channel) -> Outcome:
    (plan,) = team.on_leader(schedule.plan_stages, [config], Shards(config.data or ""))
    scorer, location = scoring.scorer(team, channel), storage.join(config.folder, _OUTCOME)
    identity = plan.identity() | {"steps": config.max_steps, "samples": scoring.samples}
    identity |= {"mid_time": config.second_time, "extractors": [features.identity for features in scorer.extractors]}
    stored = team.on_leader(lambda: Outcome.read(location) if storage.exists(location) else None)
    if stored and stored.identity == json.loads(json.dumps(identity)):
        return stored
    channel.tell(Note(f"study: {config.stage} of {storage.name(config.run)}"))
    team.on_leader(schedule.record_settings, config, preset)
    failure, scores = None, {}
    try:
        loop.train([config], team, channel)
    except DivergedError as error:
        failure = str(error).removeprefix(f"{config.stage}: ").partition(";")[0]
    else:
        generator = Generator.load(generator_of(config), team.device)
        for calls in [generator.info.usual_steps] if generator.info.is_diffusion else [1, 2]:
            score = scorer.of_generator(generator, scoring.samples, calls)
            scores[calls] = {features.metric: score[features.metric] for features in scorer.extractors}
    rows = team.on_leader(records.read_rows, config.folder)
    curve = {row["step"]: row[scorer.metric] for row in rows if scorer.metric in row}
    outcome = Outcome(identity=identity, failure=failure, curve=curve, scores=scores)
    team.on_leader(outcome.write, location)
    return outcome


def generator_of(config: Config) -> str:
    return storage.join(config.folder, records.GENERATOR)


def rounding(config: Config, team: Team, channel: Channel) -> list[dict[str, float]]:
    """For each time, medians of the starting model's residual and of the error that plain bfloat16 adds to it."""
    network, shards = model_folder.load(config.init or "")[1].to(team.device), Shards(config.data or "")
    real = shards.rows(0, min(_PROBED_IMAGES, shards.manifest.count))
    exact, rounded = (residuals(config, network, None, real, config.gap_min, way) for way in ("float32", "bfloat16"))
    columns = {
        "residual": exact.norm(dim=2),
        "error": (rounded - exact).norm(dim=2),
        "cosine": F.cosine_similarity(rounded, exact, dim=2, eps=1e-30),
    }
    return [{"t": t} | {name: rows[i].median().item() for name, rows in columns.items()} for i, t in enumerate(TIMES)]
