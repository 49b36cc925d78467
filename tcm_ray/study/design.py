"""Which runs a study makes. Later ones depend on what earlier ones found, so they go in rounds."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tcm_ray.config import values
from tcm_ray.config.config import USUAL_PRESET, Config
from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import DivergedError
from tcm_ray.io import storage
from tcm_ray.method.times import T_MAX, T_MIN
from tcm_ray.study import tasks
from tcm_ray.study.tasks import RunScores, Scoring, generator_of

FOLDER = "study"
CONTINUATIONS: tuple[str, ...] = ("stage1", "stage2")
_RATE_FACTOR = 3
_RATE_ROUNDS = 3
_DENOISING_TIMES = (0.2, 0.5, 1, 3)  # in units of t′
_THIRD_T_PRIME = 4.0
_PAPERS_LOSS = {"huber_c": 1e-8, "precision": "float32"}

Runner = Callable[[Sequence[Callable[..., Any]]], list[Any]]  # calls each with (process group, channel)


@dataclass(frozen=True)
class Lineage:
    """A pretraining and the stage 1 after it, from which the other runs branch."""

    width: int
    seed: int


@dataclass
class Study:
    """The runs that have been made, and the rounds that make more."""

    config: Config
    base: StageConfig  # of stage 2
    widths: Sequence[int]
    seeds: Sequence[int]
    scoring: Scoring
    runner: Runner
    metrics: list[str] = field(default_factory=list)  # the first one chooses
    outcomes: dict[StageConfig, RunScores] = field(default_factory=dict)
    rates: dict[tuple[int, str], list[float]] = field(default_factory=dict)  # those tried, by width and stage
    ablations: dict[str, StageConfig] = field(default_factory=dict)
    noise_runs: dict[str, StageConfig] = field(default_factory=dict)
    rounding: list[dict[str, float]] = field(default_factory=list)

    @property
    def folder(self) -> str:
        return storage.join(self.base.run, FOLDER)

    @property
    def first(self) -> Lineage:
        return Lineage(self.widths[0], self.seeds[0])

    def lineages(self, widths: Iterable[int]) -> list[Lineage]:
        return [Lineage(width, seed) for width in widths for seed in self.seeds]

    def trunk(self, lineage: Lineage, stage: str) -> StageConfig:
        run = storage.join(self.folder, f"width{lineage.width}-seed{lineage.seed}")
        times = tuple(_within_range(share * self.base.t_prime) for share in _DENOISING_TIMES)
        last = values.changed(self.base, run=run, width=lineage.width, seed=lineage.seed, dfid_times=times)
        if stage == "stage2":
            return last
        return values.changed(self.config.earlier(stage, last), mid_time=last.second_time)

    def branch(self, lineage: Lineage, stage: str, **changes: Any) -> StageConfig:
        """Stage 2, or more of stage 1 on as many rows. Its folder is named after what differs."""
        start = self.trunk(lineage, "stage1")
        base = self.base
        budget = {name: getattr(base, name) for name in ("max_steps", "eval_every", "batch", "learning_rate")}
        usual = values.changed(self.trunk(lineage, stage), init=generator_of(start), **budget)
        changes = {name: value for name, value in changes.items() if getattr(usual, name) != value}
        name = "".join(f"-{key}_{value}" for key, value in sorted(changes.items()))
        if changes.keys() - {"learning_rate"}:
            changes["dfid_times"] = ()
        return values.changed(usual, run=f"{usual.run}-branch{name}", **changes)

    def tuned(self, lineage: Lineage, stage: str, **changes: Any) -> StageConfig:
        """At the rate that did best on the first seed."""
        return self.branch(lineage, stage, learning_rate=self._best_rate(lineage.width, stage), **changes)

    def trial(self, width: int, stage: str, rate: float) -> StageConfig:
        return self.branch(Lineage(width, self.seeds[0]), stage, learning_rate=rate)

    def _best_rate(self, width: int, stage: str) -> float:
        return min(self.rates[width, stage], key=lambda rate: self.outcomes[self.trial(width, stage, rate)].best)

    def _train(self, configs: Iterable[StageConfig]) -> None:
        new = [config for config in dict.fromkeys(configs) if config not in self.outcomes]
        work = [
            functools.partial(tasks.train_and_score, c, self.config.preset or USUAL_PRESET, self.scoring) for c in new
        ]
        self.outcomes.update(zip(new, self.runner(work), strict=True))

    def compare(self) -> None:
        """Stage 2 against more of stage 1, each at its own best rate."""
        self.metrics = list(self.runner([self.scoring.identities])[0])
        for stage in ("pretrain", "stage1"):
            trunks = [self.trunk(lineage, stage) for lineage in self.lineages(self.widths)]
            self._train(trunks)
            for config in trunks:
                if failure := self.outcomes[config].failure:
                    raise DivergedError(f"{config.folder}: {failure}; lower that stage's learning_rate in --config")
        self._tune_rates()
        self._train(self.tuned(lineage, stage) for lineage in self.lineages(self.widths) for stage in CONTINUATIONS)

    def _tune_rates(self) -> None:
        """The best rate's neighbours are tried until it has a worse one on each side."""
        start = self.base.learning_rate
        self.rates = {(width, stage): [start] for width in self.widths for stage in CONTINUATIONS}
        for _ in range(_RATE_ROUNDS):
            for key, tried in self.rates.items():
                best = self._best_rate(*key) if len(tried) > 1 else start
                for rate in (_rounded(best / _RATE_FACTOR), _rounded(best * _RATE_FACTOR)):
                    if not min(tried) / 2 < rate < max(tried) * 2:
                        tried.append(rate)
                tried.sort()
            self._train(self.trial(*key, rate) for key, tried in self.rates.items() for rate in tried)

    def ablate(self) -> None:
        base = self.base
        varied = functools.partial(self.tuned, self.first, "stage2")
        usual = varied()
        runs = {"stage 2": usual, "w_b 0": varied(w_b=0.0)}
        runs |= {f"w_b {w_b:g}": varied(w_b=w_b) for w_b in (_rounded(base.w_b / 5), _rounded(base.w_b * 4))}
        for t_prime in (_within_range(base.t_prime * 0.3), _within_range(base.t_prime * 2.5)):
            runs[f"t′ {t_prime:g}"] = varied(t_prime=t_prime, mid_time=max(t_prime, _rounded(base.second_time, 6)))
        runs |= {f"ρ {rho:g}": varied(rho=rho) for rho in (0.1, 0.25, 0.5) if rho != base.rho and rho * base.batch >= 1}
        other = "normal" if base.time_distribution == "student" else "student"
        runs[f"{other} times"] = varied(time_distribution=other)
        if base.t_prime < _THIRD_T_PRIME and not self.outcomes[usual].failure:
            third = {"init": generator_of(usual), "t_prime": _THIRD_T_PRIME, "mid_time": None, "dfid_times": ()}
            runs["a third stage, t′ 4"] = values.changed(usual, run=f"{usual.run}-third", **third)
            runs["stage 2 for as long as both"] = varied(max_steps=2 * base.max_steps)
        self._train(reversed(runs.values()))  # the longest first
        self.ablations = runs

    def explain_noise(self) -> None:
        """Rounding error lengthens every residual, as the loss's c does. Does that c have the error's effect?"""
        (self.rounding,) = self.runner([functools.partial(tasks.rounding, self.tuned(self.first, "stage2"))])
        error = _rounded(statistics.median(row["error"] for row in self.rounding), 1)

        def varied(stage: str, **changes: Any) -> StageConfig:
            usual = {"precision": self.base.precision} if self.base.precision in ("auto", "paired") else {}
            return self.tuned(self.first, stage, **_PAPERS_LOSS | usual | changes)

        wide_gap = min(_rounded(16 * self.base.gap_min), 0.5)
        large = _rounded(10 * error)
        self.noise_runs = {
            "stage 2, exact, c 1e-8": varied("stage2"),
            "plain bfloat16": varied("stage2", precision="bfloat16"),
            f"c {error:g}, the error's size": varied("stage2", huber_c=error),
            f"c {large:g}": varied("stage2", huber_c=large),
            f"gap {wide_gap:g}": varied("stage2", gap_min=wide_gap),
            "more stage 1, exact, c 1e-8": varied("stage1"),
            f"more stage 1, c {error:g}": varied("stage1", huber_c=error),
        }
        self._train(self.noise_runs.values())


def _rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def _within_range(t: float) -> float:
    return min(max(_rounded(t, 3), 2 * T_MIN), T_MAX / 2)
