"""A run folder's report, across its stages."""

from dataclasses import dataclass
from typing import Any

from tcm_ray.evaluation import records
from tcm_ray.evaluation.records import Row
from tcm_ray.io import storage
from tcm_ray.method import objectives
from tcm_ray.models import model_folder
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.reports.pages import METRIC_TITLES, Figure, Section, chart, write_page


@dataclass(frozen=True)
class _Stage:
    title: str
    folder: str
    rows: list[Row]
    best: ModelInfo
    score: dict[str, Any]

    @property
    def metric(self) -> str:
        return next(name for name in METRIC_TITLES if name in self.score)

    def picture(self, caption: str, location: str) -> list[Figure]:
        return [Figure(f"{self.title}, {caption}", storage.read(location))] if storage.exists(location) else []


def write_report(run: str) -> None:
    """Writes a run's report.html from what its stages have stored."""
    stages = []
    for name in objectives.stages():
        folder = storage.join(run, name)
        if storage.exists(storage.join(folder, records.GENERATOR, model_folder.CONFIG)):
            best = model_folder.read_info(storage.join(folder, records.GENERATOR))
            if best.score:
                stages.append(
                    _Stage(objectives.of_stage(name).title, folder, records.read_rows(folder), best, best.score)
                )
    consistency = [stage for stage in stages if not stage.best.is_diffusion]
    sections = [
        Section("Results", "Each stage's best generator. Lower scores are better.", list(map(_result, stages))),
        Section("Samples", "The same seeds in every grid.", figures=[f for s in reversed(stages) for f in _grids(s)]),
        Section(
            "Scores",
            "The denoising distance scores f(x₀ + tε, t) over real images. Truncation lets it rise below t′, so that "
            "it can fall above. Stage 2 carries on from the step of stage 1's best generator.",
            figures=_scores(consistency or stages),
        ),
        Section("Losses", "The scale of a loss moves with the gap and the settings.", figures=list(map(_loss, stages))),
        Section("Loss by noise level", "Over the first and last fifth of each stage.", figures=[*map(_levels, stages)]),
        Section(
            "Nearest training images",
            "Each column is a sample above its three nearest training images, by pixels. Copies mean memorising.",
            figures=[f for s in stages for f in s.picture("best generator", storage.join(s.folder, records.NEAREST))],
        ),
    ]
    write_page(storage.join(run, records.REPORT), f"Run {storage.name(run)}", sections)


def _result(stage: _Stage) -> dict[str, Any]:
    return {
        "stage": stage.title,
        "score": stage.score[stage.metric],
        "metric": METRIC_TITLES[stage.metric],
        "samples": stage.score["samples"],
        "network calls": stage.score["steps"],
        "taken at step": stage.score["stage_step"],
        "steps trained": stage.rows[-1]["step"] if stage.rows else None,
    }


def _grids(stage: _Stage) -> list[Figure]:
    figures = []
    for calls in [stage.best.usual_steps] if stage.best.is_diffusion else [1, 2]:
        location = records.grid_location(stage.folder, stage.score["stage_step"], calls)
        figures += stage.picture("one step" if calls == 1 else f"{calls} steps", location)
    return figures


def _series(rows: list[Row], x: str, y: str) -> tuple[list[Any], list[Any]]:
    kept = [row for row in rows if row.get(y) is not None]
    return [row[x] for row in kept], [row[y] for row in kept]


def _scores(stages: list[_Stage]) -> list[Figure]:
    if not stages:
        return []
    denoised = [(stage, [row for row in stage.rows if row.get("denoising")]) for stage in stages]
    times = sorted({t for _, rows in denoised for row in rows for t in row["denoising"]}, key=float)

    def scores(axes: Any) -> None:
        for stage in stages:
            axes.plot(*_series(stage.rows, "total_step", stage.metric), "o-", label=stage.title)

    def denoising(axes: Any) -> None:
        for colour, t in enumerate(times):
            for index, (stage, rows) in enumerate(denoised):
                points = _series([row | row["denoising"] for row in rows], "total_step", t)
                style = "o-" if stage.best.t_prime else ".--"
                axes.plot(*points, style, color=f"C{colour}", label=None if index else f"t = {t}")

    figures = [chart(METRIC_TITLES[stages[-1].metric], "step", "distance", scores)]
    return figures + ([chart("Denoising distance (solid: stage 2)", "step", "distance", denoising)] if times else [])


def _loss(stage: _Stage) -> Figure:
    def draw(axes: Any) -> None:
        for name in ("boundary_loss", "consistency_loss") if stage.best.t_prime else ("loss",):
            axes.plot(*_series(stage.rows, "step", name), label=name.replace("_", " "))

    return chart(stage.title, "step", "loss", draw)


def _levels(stage: _Stage) -> Figure:
    def draw(axes: Any) -> None:
        fifth = max(len(stage.rows) // 5, 1)
        for label, rows in (("first fifth", stage.rows[:fifth]), ("last fifth", stage.rows[-fifth:])):
            levels: dict[float, list[float]] = {}
            for t, loss in (level for row in rows for level in row["loss_by_time"].items()):
                levels.setdefault(float(t), []).append(loss)
            axes.plot(sorted(levels), [sum(levels[t]) / len(levels[t]) for t in sorted(levels)], ".-", label=label)

    return chart(stage.title, "t", "mean row loss", draw, log="xy")
