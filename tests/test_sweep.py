import csv
import math
from pathlib import Path

import pytest
from support import Process, config_of, make_shards, quick, resolved, run_process, wait_for

from tcm_ray import Generator
from tcm_ray.evaluation import records
from tcm_ray.models import model_folder
from tcm_ray.tuning import space
from tcm_ray.tuning.history import Trial, TrialHistory

BASE = config_of("stage2", t_prime=1, rho=0.25, w_b=0.1)


def space_of(method, *texts, trials=30):
    return space.Space(space.parse_ranges(texts, BASE), method, BASE, trials)


def test_a_grid_starts_with_the_base_and_has_each_point_once():
    grid = space_of("grid", "t-prime=0.5..2", "w_b=0.1, 1", "optimizer=adam,radam")
    points = [tuple(grid.propose(number, []).values()) for number in range(grid.size)]
    assert points[0] == (1, 0.1, "adam") and len(set(points)) == len(points) == 12


def test_the_model_based_search_learns_and_the_random_one_does_not():
    def late_error(method):
        searched, results = space_of(method, "w_b=0.01..100", "batch=8..64"), []
        for number in range(30):
            point = searched.propose(number, results)
            space.applied(BASE, point)
            results.append((point, abs(math.log(point["w_b"] / 10)) if point["w_b"] > 0.05 else math.inf))
        return sorted(score for _, score in results[15:])[7]

    assert late_error("optuna") < late_error("random") / 2


def test_the_mid_time_follows_t_prime():
    assert space.applied(config_of("stage2", t_prime=1, mid_time=1.5), {"t_prime": 4}).second_time == 6


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("wb=1..2", "did you mean w_b"),
        ("rho=0.001..0.5", "no boundary rows"),
        ("t_prime=1..99", "t_prime"),
        ("w_b=2..1", "lower number"),
        ("w_b", "NAME=LOW..HIGH"),
        ("w_b=a,b", "valid number"),
    ],
)
def test_bad_ranges_are_refused_at_once(text, cause, tcm, tmp_path):
    assert cause in tcm.refuses("sweep", "--run", tmp_path / "run", "--add-ranges", text)
    assert not (tmp_path / "run").exists()


def test_ranges_from_a_config_file(tcm, tmp_path):
    (tmp_path / "sweep.yaml").write_text("sweep:\n  search: grid\n  ranges:\n    w_b: [7, 8]\n    rho: 0.3..0.5\n")
    assert "7 trials of stage 2 over w_b, rho" in tcm("sweep", "--config", tmp_path / "sweep.yaml", "--dry-run")


def test_asha_remembers_its_rungs_and_its_grace_period(tmp_path):
    from tcm_ray.cluster.tuning import _TrialScheduler

    history, base = TrialHistory(str(tmp_path)), config_of("stage2", max_steps=90)
    fresh = _TrialScheduler(history, base, 20)
    history.add(Trial(number=0, point={}, state="finished", scores={10: 1.0, 20: 1.0}))
    resumed = _TrialScheduler(TrialHistory(str(tmp_path)), base, 20)
    assert [fresh._verdict(1, 20, 5.0), resumed._verdict(1, 10, 5.0)] == ["CONTINUE", "CONTINUE"]
    assert [resumed._verdict(1, 20, 5.0), resumed._verdict(2, 20, 0.5)] == ["STOP", "CONTINUE"]


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_stops_trials_in_inception_features(
    tcm, models, inception_weights, on_cluster, browser, tmp_path
):
    """The cluster has two CPUs, so the later trials run only if those that ended gave theirs back."""
    data, run = make_shards(tmp_path, 8), tmp_path / "run"
    flags = [*quick(data, run, models["mlp"], steps=24), "--optimizer", "adam", "--eval-every", 8, "--eval-samples", 4]
    flags += ["--features", "inception", "--feature-weights", inception_weights, "--t-prime", 0.7, "--search", "grid"]
    flags += ["--init-step", 0, "--learning-rate", 1e-9, "--ranges", "learning_rate=1e-9,1e-3,2e-3,30"]
    with Process(tmp_path / "first", "sweep", *flags) as first:
        first.until(lambda: "finished at" in first.output, 400)
    wait_for(lambda: not on_cluster.processes("ray::RayTrainWorker"))
    before = [trial for trial in TrialHistory(str(run)).record.trials if trial.state != "running"]
    written = [Path(run, f"sweep/trials/{trial.number:03d}/stage2/config.yaml").stat().st_mtime for trial in before]
    assert "another ranges" in tcm.refuses("sweep", *flags, "--ranges", "w_b=1,2")
    run_process(tmp_path / "second", "sweep", *flags)

    record = TrialHistory(str(run)).record
    assert all(trial == record.trials[trial.number] for trial in before)
    assert written == [Path(run, f"sweep/trials/{t.number:03d}/stage2/config.yaml").stat().st_mtime for t in before]
    rows = {float(row["learning_rate"]): row for row in csv.DictReader((run / "sweep/trials.csv").open())}
    assert rows[30]["state"] == "diverged" and rows[1e-9]["state"] == "finished" and rows[1e-9]["fd_inception"]
    stopped = [trial for trial in record.trials if trial.state == "stopped"]
    assert stopped and all(
        records.read_rows(f"{run}/sweep/trials/{t.number:03d}/stage2")[-1]["step"] <= 10 for t in stopped
    )
    assert all(row["boundary_loss"] > 0 for row in records.read_rows(f"{run}/sweep/trials/000/stage2"))
    (winner,) = (rate for rate, row in rows.items() if row["winner"])
    assert float(rows[winner]["on_fresh_seeds"]) == min(record.rescored.values())
    assert Generator.load(run / "sweep/best/generator").info.lineage[-1]["settings"]["learning_rate"] == winner
    assert model_folder.read_info(f"{run}/sweep/best/generator").mid_time == 0.7
    assert resolved("--config", f"{run}/sweep/best/config.yaml")[1].learning_rate == winner
    wait_for(lambda: not on_cluster.processes("ray::RayTrainWorker"))
    with browser() as page:
        page.goto(f"file://{run}/sweep/report.html")
        assert page.locator("tr").count() == 5 and page.locator("img").count() == 2
