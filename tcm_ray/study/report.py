"""A study's tables and figures."""

import functools
import statistics
from collections import defaultdict
from typing import Any

from tcm_ray.config.sections import StageConfig
from tcm_ray.evaluation import records
from tcm_ray.evaluation.records import Row
from tcm_ray.io import storage
from tcm_ray.io.documents import write_json
from tcm_ray.models import model_folder
from tcm_ray.reports.pages import METRIC_TITLES, Figure, Section, chart, write_page
from tcm_ray.study.design import CONTINUATIONS, Study
from tcm_ray.study.tasks import generator_of

TABLES = "tables.json"
_MORE = "more stage 1"
_TRUNCATED = "stage 2"


def publish(study: Study) -> None:
    """Writes the study's report and tables, as far as it has come."""
    metric = METRIC_TITLES[study.metrics[0]]
    sections = [
        Section(
            "Stage 2 against more of stage 1",
            f"Mean ± standard deviation over {len(study.seeds)} training seeds, on {study.scoring.samples:,} samples "
            f"that had no part in any choice. Rates and checkpoints were chosen by {metric}. Lower is better.",
            [row for width in study.widths for row in _comparison(study, width)],
            [chart(f"Width {w}", "step", metric, functools.partial(_progress, study, w)) for w in study.widths],
        ),
        Section(
            "Stage 2's lead, seed by seed",
            "By how much its score is below that of more stage 1 from the same model.",
            [row for width in study.widths for row in _leads(study, width)],
        ),
        Section("Learning rates", "The best score that each reached on the first seed.", _rates(study)),
        Section(
            "Denoising below and above t′",
            f"The distance of f(x₀ + tε, t) at the last step, averaged over seeds. t′ is {study.base.t_prime:g}.",
            [row for width in study.widths for row in _denoising(study, width)],
            [
                chart(f"t = {t:g}", "step", "distance", functools.partial(_progress, study, study.widths[0], t=t))
                for t in study.trunk(study.first, "stage1").dfid_times
            ],
        ),
        _variants(study, "Ablations", "One change each, on the first seed, at stage 2's rate.", study.ablations),
        Section("Plain bfloat16's error", "Median lengths on the stage-1 model, at the smallest gap.", study.rounding),
        _variants(study, "Rounding noise, c and the gap", "On the first seed.", study.noise_runs),
        Section("Samples", "One step, from the first seed's best generators.", figures=_samples(study)),
    ]
    write_json(storage.join(study.folder, TABLES), {s.title: s.table for s in sections if s.table})
    write_page(storage.join(study.folder, records.REPORT), "Study", sections)


def _runs(study: Study, width: int) -> dict[str, list[StageConfig]]:
    """By seed."""
    lineages = study.lineages([width])
    return {
        "diffusion": [study.trunk(lineage, "pretrain") for lineage in lineages],
        "stage 1": [study.trunk(lineage, "stage1") for lineage in lineages],
        _MORE: [study.tuned(lineage, "stage1") for lineage in lineages],
        _TRUNCATED: [study.tuned(lineage, "stage2") for lineage in lineages],
    }


def _spread(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.4g}"
    return f"{mean} ± {float(f'{statistics.stdev(values):.2g}'):g}" if len(values) > 1 else mean


def _comparison(study: Study, width: int) -> list[Row]:
    rows = []
    for name, configs in _runs(study, width).items():
        sound = [study.outcomes[config].scores for config in configs if not study.outcomes[config].failure]
        for calls in sound[0] if sound else [1]:
            row: Row = {"width": width, "model": name, "calls": calls}
            row |= {m: _spread([scores[calls][m] for scores in sound]) if sound else None for m in study.metrics}
            rows.append(row | {"rate": configs[0].learning_rate, "diverged": len(configs) - len(sound)})
    return rows


def _leads(study: Study, width: int) -> list[Row]:
    runs = _runs(study, width)
    rows = []
    for seed, *pair in zip(study.seeds, runs[_MORE], runs[_TRUNCATED], strict=True):
        more, truncated = (study.outcomes[config].scores for config in pair)
        is_leader = {
            f"{m}, {calls} step": f"{1 - truncated[calls][m] / more[calls][m]:+.1%}" if more and truncated else None
            for m in study.metrics
            for calls in (1, 2)
        }
        rows.append({"width": width, "seed": seed} | is_leader)
    return rows


def _rates(study: Study) -> list[Row]:
    names = dict(zip(CONTINUATIONS, (_MORE, _TRUNCATED), strict=True))
    rows = []
    for (width, stage), rates in study.rates.items():
        for rate in rates:
            outcome = study.outcomes[study.trial(width, stage, rate)]
            rows.append({"width": width, "model": names[stage], "rate": rate, "score": outcome.failure or outcome.best})
    return rows


def _mean_curve(study: Study, configs: list[StageConfig], t: float | None) -> dict[int, float]:
    """The score, or the denoising distance at t, by step."""
    values = defaultdict(list)
    for config in configs:
        for row in records.read_rows(config.folder):
            value = row.get(study.metrics[0]) if t is None else row.get("denoising", {}).get(f"{t:g}")
            if value is not None and not study.outcomes[config].failure:
                values[row["step"]].append(value)
    return {step: statistics.fmean(found) for step, found in sorted(values.items())}


def _progress(study: Study, width: int, axes: Any, t: float | None = None) -> None:
    for name, configs in list(_runs(study, width).items())[1:]:
        curve = _mean_curve(study, configs, t)
        before = 0 if name == "stage 1" else study.trunk(study.first, "stage1").max_steps
        axes.plot([before + step for step in curve], list(curve.values()), ".-", label=name)


def _denoising(study: Study, width: int) -> list[Row]:
    rows = []
    for name, configs in list(_runs(study, width).items())[1:]:
        curves = {f"t = {t:g}": _mean_curve(study, configs, t) for t in configs[0].dfid_times}
        rows.append({"width": width, "model": name} | {t: c[max(c)] if c else None for t, c in curves.items()})
    return rows


def _variants(study: Study, title: str, text: str, runs: dict[str, StageConfig]) -> Section:
    outcomes = {name: study.outcomes[config] for name, config in runs.items()}
    rows = []
    for name, outcome in outcomes.items():
        scores = {f"{m}, {calls} step": outcome.scores.get(calls, {}).get(m) for m in study.metrics for calls in (1, 2)}
        rows.append({"run": name} | scores | {"at the last step": outcome.failure or outcome.curve[max(outcome.curve)]})

    def curves(name: str, axes: Any) -> None:
        for label in (next(iter(outcomes)), name):
            axes.plot(list(outcomes[label].curve), list(outcomes[label].curve.values()), ".-", label=label)

    figures = [chart(name, "step", study.metrics[0], functools.partial(curves, name)) for name in list(outcomes)[1:]]
    return Section(title, text, rows, figures)


def _samples(study: Study) -> list[Figure]:
    figures = []
    for name, (config, *_) in _runs(study, study.widths[0]).items():
        if not study.outcomes[config].failure:
            info = model_folder.read_info(generator_of(config))
            grid = records.grid_location(config.folder, (info.score or {})["stage_step"], info.usual_steps)
            figures.append(
                Figure(f"{name}, {info.usual_steps} calls" if info.is_diffusion else name, storage.read(grid))
            )
    return figures
