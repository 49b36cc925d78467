"""What a sweep leaves behind: the winner, trials.csv and a report."""

import csv
import functools
import io
import math
from typing import Any

from tcm_ray import model_folder, settings, storage
from tcm_ray.config import Config
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.evaluation.pages import METRIC_TITLES, Section, chart, write_page
from tcm_ray.sweep.ledger import History, Ledger, Trial
from tcm_ray.sweep.space import Range, applied

FRESH_SEEDS = 2 * 10**9
_FINALISTS = 3
_COLOURS = {"finished": "C0", "stopped": "0.6", "diverged": "C3", "running": "C1"}


def finalists(history: History) -> list[int]:
    """The best trials, and the base config's, which the winner has to beat."""
    sound = sorted((trial for trial in history.trials if trial.best < math.inf), key=lambda trial: trial.best)
    if not sound:
        raise DivergedError("every trial diverged; lower --learning-rate, or sweep larger values of w_b")
    return [trial.number for place, trial in enumerate(sound) if place < _FINALISTS or trial.number == 0]


def trial_generator(ledger: Ledger, number: int) -> str:
    return storage.join(ledger.trial_run(number), "stage2", records.GENERATOR)


def publish(ledger: Ledger, base: Config, ranges: dict[str, Range], preset: str) -> Trial:
    history = ledger.history
    winner = history.trials[min(history.rescored, key=history.rescored.__getitem__)]
    best = storage.join(ledger.folder, "best")
    model_folder.copy(trial_generator(ledger, winner.number), storage.join(best, records.GENERATOR))
    storage.write(storage.join(best, "config.yaml"), settings.to_yaml(applied(base, winner.point, run=best), preset))
    rows = [_row(history, trial, winner) for trial in history.trials]
    text = io.StringIO()
    table = csv.DictWriter(text, list(rows[0]))
    table.writeheader()
    table.writerows(rows)
    storage.write(storage.join(ledger.folder, "trials.csv"), text.getvalue().encode())
    write_page(storage.join(ledger.folder, records.REPORT), "Stage-2 sweep", _sections(history, winner, rows, ranges))
    return winner


def _row(history: History, trial: Trial, winner: Trial) -> dict[str, Any]:
    return {
        "trial": trial.number,
        **trial.point,
        "state": trial.state,
        "steps": trial.steps,
        f"{history.metric}": trial.best if trial.best < math.inf else None,
        "on_fresh_seeds": history.rescored.get(trial.number),
        "winner": "yes" if trial is winner else "",
    }


def _sections(history: History, winner: Trial, rows: list[dict[str, Any]], ranges: dict[str, Range]) -> list[Section]:
    metric = METRIC_TITLES[history.metric or ""]

    def curves(axes: Any) -> None:
        axes.axhline(history.starting_score, color="k", linestyle=":", label="starting model")
        for trial in history.trials:
            style: dict[str, Any] = {"color": _COLOURS[trial.state], "linewidth": 1}
            if trial is winner:
                style = {"color": "C2", "linewidth": 2.5, "label": "winner", "zorder": 3}
            axes.plot([0, *trial.scores], [history.starting_score, *trial.scores.values()], ".-", **style)

    def against(name: str, axes: Any) -> None:
        def place(trial: Trial) -> Any:
            numeric = all(isinstance(other.point[name], int | float) for other in history.trials)
            return trial.point[name] if numeric else str(trial.point[name])

        for state in ("finished", "stopped"):
            if trials := [trial for trial in history.trials if trial.state == state]:
                axes.scatter([*map(place, trials)], [t.best for t in trials], color=_COLOURS[state], label=state)
        axes.scatter([place(winner)], [winner.best], color="C2", marker="*", s=180, label="winner")
        if lost := [place(trial) for trial in history.trials if trial.state == "diverged"]:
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
