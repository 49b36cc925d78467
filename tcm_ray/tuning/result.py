"""What a sweep leaves behind: the winner, trials.csv and a report."""

import csv
import functools
import io
import math
from typing import Any

from tcm_ray.config import values
from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.reports.pages import METRIC_TITLES, Section, chart, write_page
from tcm_ray.tuning.history import STAGE, SweepRecord, Trial, TrialHistory
from tcm_ray.tuning.space import Range, applied

BEST = "best"
FRESH_SEEDS = 2 * 10**9
_FINALISTS = 3
_COLOURS = {"finished": "C0", "stopped": "0.6", "diverged": "C3", "running": "C1"}


def finalists(record: SweepRecord) -> list[int]:
    """The best trials, and the base config's, which the winner has to beat."""
    sound = sorted((trial for trial in record.trials if trial.best < math.inf), key=lambda trial: trial.best)
    if not sound:
        raise DivergedError("every trial diverged; lower --learning-rate, or sweep larger values of w_b")
    return [trial.number for place, trial in enumerate(sound) if place < _FINALISTS or trial.number == 0]


def trial_generator(history: TrialHistory, number: int) -> str:
    """Where a trial's best model is."""
    return storage.join(history.trial_run(number), STAGE, records.GENERATOR)


def publish(history: TrialHistory, base: StageConfig, ranges: dict[str, Range], preset: str) -> Trial:
    """Writes the winner, the table and the report, and returns the winner."""
    record = history.record
    winner = record.trials[min(record.rescored, key=record.rescored.__getitem__)]
    best = storage.join(history.folder, BEST)
    model_folder.copy(trial_generator(history, winner.number), storage.join(best, records.GENERATOR))
    storage.write(storage.join(best, "config.yaml"), values.to_yaml(applied(base, winner.point, run=best), preset))
    rows = [_row(record, trial, winner) for trial in record.trials]
    text = io.StringIO()
    table = csv.DictWriter(text, list(rows[0]))
    table.writeheader()
    table.writerows(rows)
    storage.write(storage.join(history.folder, "trials.csv"), text.getvalue().encode())
    write_page(storage.join(history.folder, records.REPORT), "Stage-2 sweep", _sections(record, winner, rows, ranges))
    return winner


def _row(record: SweepRecord, trial: Trial, winner: Trial) -> dict[str, Any]:
    return {
        "trial": trial.number,
        **trial.point,
        "state": trial.state,
        "steps": trial.steps,
        f"{record.metric}": trial.best if trial.best < math.inf else None,
        "on_fresh_seeds": record.rescored.get(trial.number),
        "winner": "yes" if trial is winner else "",
    }


def _sections(
    record: SweepRecord, winner: Trial, rows: list[dict[str, Any]], ranges: dict[str, Range]
) -> list[Section]:
    metric = METRIC_TITLES[record.metric or ""]

    def curves(axes: Any) -> None:
        axes.axhline(record.starting_score, color="k", linestyle=":", label="starting model")
        for trial in record.trials:
            style: dict[str, Any] = {"color": _COLOURS[trial.state], "linewidth": 1}
            if trial is winner:
                style = {"color": "C2", "linewidth": 2.5, "label": "winner", "zorder": 3}
            axes.plot([0, *trial.scores], [record.starting_score, *trial.scores.values()], ".-", **style)

    def against(name: str, axes: Any) -> None:
        def place(trial: Trial) -> Any:
            numeric = all(isinstance(other.point[name], int | float) for other in record.trials)
            return trial.point[name] if numeric else str(trial.point[name])

        for state in ("finished", "stopped"):
            if trials := [trial for trial in record.trials if trial.state == state]:
                axes.scatter([*map(place, trials)], [t.best for t in trials], color=_COLOURS[state], label=state)
        axes.scatter([place(winner)], [winner.best], color="C2", marker="*", s=180, label="winner")
        if lost := [place(trial) for trial in record.trials if trial.state == "diverged"]:
            top = axes.get_xaxis_transform()
            axes.scatter(lost, [0.97] * len(lost), color="C3", marker="x", transform=top, label="diverged")

    by_setting = [
        chart(name, name, "best score", functools.partial(against, name), "xy" if axis.logarithmic else "y")
        for name, axis in ranges.items()
    ]
    return [
        Section("Trials", f"{metric}; lower is better. Trial 0 has the base settings.", rows),
        Section("Learning curves", "Grey trials were stopped early.", figures=[chart(metric, "step", "score", curves)]),
        Section("Score against each setting", "The other settings vary too.", figures=by_setting),
    ]
