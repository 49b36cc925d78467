"""Ray Train, with real workers."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import Process, departure, make_shards, noise_images, quick, run_process, wait_for

from tcm_ray import TcmError
from tcm_ray.cluster import capacity
from tcm_ray.cluster.capacity import NodeGroup
from tcm_ray.data import manifest
from tcm_ray.evaluation import records
from tcm_ray.training import commits

ROUNDING = 2e-3  # of the distance that training moves the weights; another seed is above 0.3


@pytest.mark.parametrize(("kind", "sharded"), [("ddpmpp", False), ("edm2", True)])
def test_two_workers_give_one_workers_weights(kind, sharded, tcm, shards, models, on_cluster, tmp_path):
    start, flags = models[kind], ["--eval-samples", 600, "--average-rates", 1, 9]
    tcm("stage2", *quick(shards, tmp_path / "one", start, steps=8, batch=11), *flags, "--no-ray")
    two = quick(shards, tmp_path / "two", start, steps=5, batch=11)
    said = run_process(
        tmp_path / "log", "stage2", *two, *flags, "--workers", 2, "--micro-batch", 2, "--shard-state", sharded
    )
    assert "2 × " in said and len(commits.read(commits.committed(f"{tmp_path}/two/stage2")[0]).parts) == 2 + 2 * sharded
    tcm("stage2", *two, *flags, "--no-ray", "--max-steps", 8)
    assert departure(tmp_path / "two/stage2/last", tmp_path / "one/stage2/last", start) < ROUNDING
    ours, theirs = (records.read_rows(f"{tmp_path}/{run}/stage2")[0] for run in ("two", "one"))
    assert ours["boundary_loss"] == pytest.approx(theirs["boundary_loss"], rel=1e-3)


def test_a_killed_worker_restarts_and_sigterm_saves_first(tcm, shards, models, on_cluster, tmp_path):
    def flags(run, steps):
        slow = ["--learning-rate", 1e-5, "--checkpoint-every", 20, "--eval-every", 10**6]
        return [*quick(shards, tmp_path / run, models["mlp"], steps=steps, batch=4), *slow]

    with Process(tmp_path / "log", "stage2", *flags("broken", 10**6), "--workers", 2) as job:
        job.until(lambda: commits.committed(f"{tmp_path}/broken/stage2"))
        on_cluster.processes("ray::RayTrainWorker")[0].kill()
        job.until(lambda: "resuming at step" in job.output)
        job.process.send_signal(signal.SIGTERM)
        assert "saved at step" in job.finish(130)
    last = commits.read(commits.committed(f"{tmp_path}/broken/stage2")[0]).step + 1
    for run in ("broken", "whole"):
        tcm("stage2", *flags(run, last), "--no-ray")
    assert departure(tmp_path / "broken/stage2/last", tmp_path / "whole/stage2/last", models["mlp"]) < ROUNDING
    steps = [row["step"] for row in records.read_rows(f"{tmp_path}/broken/stage2")]
    assert steps == sorted(set(steps)) and set(range(2, last, 2)) <= set(steps)


def test_one_workers_bad_shard_ends_the_job_at_once(models, on_cluster, tcm, tmp_path):
    data = make_shards(tmp_path, 600)
    tcm("evaluate", models["mlp"], "--data", data, "--features", "random", "--samples", 2, "--no-ray")
    shard = tmp_path / "shards/shard-000004.tar"
    shard.write_bytes(shard.read_bytes().replace(b"IDAT", b"XXXX", 1))
    flags = [*quick(data, tmp_path / "run", models["mlp"], batch=64), "--workers", 2]
    assert "shard-000004.tar: has changed" in run_process(tmp_path / "log", "stage2", *flags, status=1)
    wait_for(lambda: not on_cluster.processes("ray::RayTrainWorker"))


def test_evaluation_is_the_same_on_any_number_of_workers(tcm, models, on_cluster, tmp_path):
    flags = [
        "evaluate",
        models["mlp"],
        "--features",
        "random",
        "--samples",
        1300,
        "--dfid-times",
        1,
        "--json",
        "--data",
    ]
    for name in "ab":
        (tmp_path / name).mkdir()
    alone = tcm.json(*flags, make_shards(tmp_path / "a", 1100), "--no-ray")
    command = [sys.executable, "-m", "tcm_ray", *map(str, flags), make_shards(tmp_path / "b", 1100), "--workers", "2"]
    together = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert together.keys() == alone.keys()
    for name, value in alone.items():
        assert together[name] == (pytest.approx(value, rel=1e-6) if isinstance(value, float | dict) else value), name


def test_prepare_on_a_cluster_writes_the_same_bytes(tcm, on_cluster, tmp_path):
    np.savez(tmp_path / "images.npz", noise_images(1500))
    run_process(tmp_path / "log", "prepare", tmp_path / "images.npz", tmp_path / "ray")
    tcm("prepare", tmp_path / "images.npz", tmp_path / "local", "--no-ray")
    assert manifest.read(f"{tmp_path}/ray") == manifest.read(f"{tmp_path}/local")


def test_resources_that_can_never_come_are_refused(shards, models, on_cluster, tmp_path):
    flags = [*quick(shards, tmp_path / "run", models["mlp"]), "--workers", 9]
    assert "can never have more than" in run_process(tmp_path / "log", "stage2", *flags, status=1)


def test_requests_fit_the_cluster():
    cloud = [NodeGroup(0, 0, 1), NodeGroup(96, 8, 2)]
    assert capacity.request(cloud, None, None) == capacity.Request(16, 16, True, 4)
    assert capacity.request(cloud, 6, 2, jobs=12) == capacity.Request(6, 2, True, 4, 2)
    assert capacity.request([NodeGroup(8, 0, 1)], None, None) == capacity.Request(1, 1, False, 8)
    assert capacity.request([NodeGroup(8, 0, 1)], 2, None, jobs=3) == capacity.Request(2, 2, False, 1, 3)
    with pytest.raises(TcmError, match="never have more than 16"):
        capacity.request(cloud, 17, None)
