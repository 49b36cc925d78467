"""The ranges of a sweep, and which settings each trial gets."""

import itertools
import math
import random
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from tcm_ray.config.sections import SpanSection, StageConfig, StageSettings, field_names
from tcm_ray.config.values import changed, typed, validated
from tcm_ray.errors import TcmError, unknown
from tcm_ray.io.documents import Record
from tcm_ray.method.times import T_MAX, T_MIN

Method = Literal["optuna", "random", "grid"]
Point = dict[str, Any]

MAX_TRIALS = 1000
SWEEPABLE = field_names(StageSettings) - field_names(SpanSection) - {"distill", "earlier_rates"}
_GRID_POINTS = 3
_RANDOM_TRIALS_FIRST = 5


class Range(Record):
    """Choices, or an interval between two values. An interval above zero is searched on a log scale."""

    values: tuple[Any, ...]
    interval: bool = False

    @property
    def logarithmic(self) -> bool:
        return self.interval and self.values[0] > 0

    def rounded(self, value: float) -> float:
        low, high = self.values
        return round(value) if isinstance(low, int) else min(max(float(f"{value:.3g}"), low), high)

    def grid(self) -> list[Any]:
        if not self.interval:
            return list(self.values)
        low, high = self.values
        shares = [index / (_GRID_POINTS - 1) for index in range(_GRID_POINTS)]
        points = [low * (high / low) ** share if self.logarithmic else low + (high - low) * share for share in shares]
        return list(dict.fromkeys(map(self.rounded, points)))


def usual_ranges(base: StageConfig) -> tuple[str, ...]:
    """The ranges of t′, ρ and w_b that are swept if none are given."""
    lowest = max(base.t_prime / 2.5, 2 * T_MIN)
    highest = min(base.t_prime * 2.5, T_MAX / 2)
    return f"t_prime={lowest:.3g}..{highest:.3g}", "rho=0.1..0.5", "w_b=0.05..2"


def parse_ranges(texts: Iterable[str], base: StageConfig) -> dict[str, Range]:
    """Each text is NAME=LOW..HIGH or NAME=A,B,C. A later one replaces an earlier one of the same name."""
    ranges = {}
    for text in texts:
        name, _, listed = (part.strip() for part in text.partition("="))
        name = name.replace("-", "_")
        if name not in SWEEPABLE:
            raise unknown("stage-2 setting to sweep", name, SWEEPABLE)
        interval = ".." in listed
        words = [word.strip() for word in re.split(r"\.\.+" if interval else ",", listed)]
        if not all(words) or (interval and len(words) != 2):
            raise TcmError(f"{text!r}: a range is NAME=LOW..HIGH or NAME=A,B,C")
        values = [value_of(validated(vars(base) | typed({name: word})), name) for word in words]
        if interval and not (all(isinstance(value, int | float) for value in values) and values[0] < values[1]):
            raise TcmError(f"{text!r}: an interval runs from a lower number to a higher one")
        ranges[name] = Range(values=tuple(dict.fromkeys(values)), interval=interval)
    if not ranges:
        raise TcmError("there are no ranges to sweep")
    return ranges


def value_of(config: StageConfig, name: str) -> Any:
    """A setting's value, as a point of a sweep has it."""
    value = config.second_time if name == "mid_time" else getattr(config, name)
    return value[0] if isinstance(value, tuple) else value


def applied(base: StageConfig, point: Point, **others: Any) -> StageConfig:
    """A trial's config. Its mid time keeps its ratio to t′."""
    follows = {"mid_time": None, "mid_ratio": base.second_time / base.t_prime}
    values = {name: (value,) if isinstance(getattr(base, name), tuple) else value for name, value in point.items()}
    return changed(base, **follows | values | others)


def _product(axes: dict[str, list[Any]]) -> list[Point]:
    if math.prod(map(len, axes.values())) > MAX_TRIALS:
        raise TcmError(f"these ranges combine to more than the limit of {MAX_TRIALS:,} points")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def extremes(ranges: dict[str, Range]) -> list[Point]:
    """Every combination of ends and choices, among the settings that constrain each other."""
    linked = [("rho", "batch"), ("t_prime", "mid_time"), ("average", "average_rates")]
    return [p for names in linked for p in _product({n: list(ranges[n].values) for n in names if n in ranges})]


class Space:
    """Trial 0 has the base config's own values. A proposal depends only on the seed and on earlier results."""

    def __init__(self, ranges: dict[str, Range], method: Method, base: StageConfig, trials: int) -> None:
        self.ranges = ranges
        self.method = method
        self.seed = base.seed
        self._listed = [{name: value_of(base, name) for name in ranges}]
        if method == "grid":
            grid = _product({name: axis.grid() for name, axis in ranges.items()})
            random.Random(base.seed).shuffle(grid)  # early stopping saves little when every trial beats the last
            self._listed += [point for point in grid if point != self._listed[0]]
        self.size = len(self._listed) if method == "grid" else trials

    def propose(self, number: int, results: Sequence[tuple[Point, float]]) -> Point:
        if number < len(self._listed):
            return self._listed[number]
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        axes: dict[str, Any] = {
            name: FloatDistribution(axis.values[0], axis.values[1], log=axis.logarithmic)
            if axis.interval
            else CategoricalDistribution(axis.values)
            for name, axis in self.ranges.items()
        }
        seed = (self.seed * MAX_TRIALS + number) % 2**32
        guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS_FIRST)
        study = optuna.create_study(sampler=guided if self.method == "optuna" else optuna.samplers.RandomSampler(seed))
        for point, score in filter(lambda result: self._holds(result[0]), results):
            study.add_trial(optuna.trial.create_trial(params=point, distributions=axes, value=score))
        drawn = study.ask(axes).params
        return {name: axis.rounded(drawn[name]) if axis.interval else drawn[name] for name, axis in self.ranges.items()}

    def _holds(self, point: Point) -> bool:
        return all(
            point[name] is not None and axis.values[0] <= point[name] <= axis.values[1]
            if axis.interval
            else point[name] in axis.values
            for name, axis in self.ranges.items()
        )
