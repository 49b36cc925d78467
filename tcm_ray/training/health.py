"""Notices a run that has gone wrong, before it is saved over a good checkpoint."""

import math
import shlex
from typing import NoReturn

import torch

from tcm_ray.config.sections import StageConfig
from tcm_ray.data.manifest import Manifest
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation.records import Row
from tcm_ray.models.generator import Generator, SampleRequest

_EXPLODED = 2.5  # times the data's size
# shares of the data's spread
_ALIVE = 0.5
_COLLAPSED = 0.15
_SKIPS_ALLOWED = 40  # in a row; a float16 loss scale needs fewer to settle


def probe(generator: Generator, count: int) -> tuple[float, float]:
    """One-call samples' root mean square, and their spread from one to another."""
    requests = [SampleRequest(seed, 1, None) for seed in range(count)]
    size = generator.batch_size
    images = torch.cat([generator.unclipped(requests[start : start + size]) for start in range(0, count, size)])
    return float(images.square().mean().sqrt()), float(images.var(0).mean().sqrt())


class Health:
    """Compares a stage's samples and gradients with what a sound one would have."""

    def __init__(self, config: StageConfig, manifest: Manifest, first_probe: tuple[float, float]) -> None:
        self.config = config
        self.data_spread = manifest.spread
        self._data_size = max(math.hypot(manifest.deviation, sum(manifest.channel_means) / manifest.channels), 1e-6)
        self._size_limit = _EXPLODED * max(self._data_size, first_probe[0], 0.5)
        self._first_spread = first_probe[1] / max(self.data_spread, 1e-6)

    def check_skips(self, rows: list[Row], final: bool) -> None:
        """A stretch in which every step was skipped has no loss."""
        step = rows[-1]["step"]
        last_applied = next((row["step"] for row in reversed(rows) if row["loss"] is not None), 0)
        if step - last_applied >= _SKIPS_ALLOWED or (final and not last_applied):
            safer = {"precision": "auto"} if self.config.precision == "float16" else {}
            self._fail(f"the gradient has not been finite since step {last_applied}", **safer)

    def check_samples(self, rows: list[Row], size: float, spread: float) -> Row:
        """Returns the figures to log. Stage 1 starts from a blur, so only a spread that was once there can collapse."""
        step = rows[-1]["step"]
        relative = spread / max(self.data_spread, 1e-6)
        if not size <= self._size_limit:
            self._fail(f"samples exploded by step {step}, to {size / self._data_size:.3g} times the data's size")
        highest = max([self._first_spread, *(row.get("sample_spread", 0) for row in rows)])
        if self.config.objective.sampler == "consistency" and highest > _ALIVE and relative < _COLLAPSED:
            self._fail(f"samples collapsed by step {step}, to {relative:.0%} of the data's spread")
        return {"sample_spread": relative}

    def _fail(self, what: str, **safer: str) -> NoReturn:
        """The advice names this stage's own command, since a later stage's flags would not reach it."""
        config = self.config
        rate = min(config.learning_rate, config.rate_at(0)) / 3
        changes = {
            name: f"{value:.3g}" for name, value in ({"learning_rate": rate} | config.objective.remedies()).items()
        }
        flags = [f"--{name.replace('_', '-')} {value}" for name, value in (changes | safer).items()]
        place = f"--run {shlex.quote(config.run)}" + ("" if config.ray else " --no-ray")
        raise DivergedError(
            f"{config.stage}: {what}; its earlier checkpoints are kept. Begin it again with `tcm {config.stage} "
            f"{place} --restart {' '.join(flags)}`; after that, `tcm train {place}` trains any later stages"
        )
