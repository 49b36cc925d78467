"""Real processes killed, S3 taken away, nodes added and lost. Each run must end as an unbroken one does."""

import contextlib
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest
import yaml
from servers import HAS_SEAWEED, RAY, RayHead, S3Server, end_tree, processes_below
from support import Process, departure, make_model, make_shards, noise_images, quick, run_process, wait_for

from tcm_ray.evaluation import records
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.training import commits

pytestmark = pytest.mark.slow
needs_seaweed = pytest.mark.skipif(not HAS_SEAWEED, reason="needs SeaweedFS")
WORKER, ROUNDING = "ray::RayTrainWorker", 2e-3


def newest_step(run):
    return next((int(storage.name(folder).split("-")[1]) for folder in commits.committed(f"{run}/stage2")), 0)


def kill(*processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def assert_each_step_once(run, every, last):
    steps = [row["step"] for row in records.read_rows(f"{run}/stage2")]
    assert steps == sorted(set(steps)) and set(range(every, last, every)) <= set(steps)


def test_twenty_kills_lose_only_the_steps_since_the_last_checkpoint(shards, models, on_cluster, tmp_path):
    def flags(run, steps):
        paced = ["--workers", 2, "--checkpoint-every", 4, "--eval-every", 12, "--shard-state", True]
        return ["stage2", *quick(shards, tmp_path / run, models["edm2"], steps=steps), *paced, "--learning-rate", 1e-4]

    chance, run, kills = random.Random(0), tmp_path / "broken", []
    while len(kills) < 20:
        saved = newest_step(run)
        with Process(tmp_path / "log", *flags("broken", 10**6)) as job:
            for life in range(1, 21 - len(kills)):
                lives = job.until(lambda: re.findall(r"starting with|resuming at step (\d+)", job.output)[life - 1 :])  # noqa: B023
                assert int(lives[0] or 0) >= saved and "damaged" not in job.output
                time.sleep(chance.uniform(0, 2.5))
                saved = newest_step(run)
                kills.append(chance.choice(["worker", "worker", "driver"]))
                if kills[-1] == "driver":
                    break
                kill(chance.choice(on_cluster.processes(WORKER)))
        wait_for(lambda: not on_cluster.processes(WORKER))
    last = newest_step(run) + 3
    for name in ("broken", "whole"):
        run_process(tmp_path / "log", *flags(name, last))
    apart = [
        departure(run / f"stage2/{m}", tmp_path / f"whole/stage2/{m}", models["edm2"]) for m in ("last", "generator")
    ]
    print(
        f"{kills.count('driver')} drivers and {kills.count('worker')} workers killed in {last} steps; apart by {apart}"
    )
    assert last > 40 and max(apart) < ROUNDING
    assert_each_step_once(run, 2, last)


@needs_seaweed
def test_a_kill_in_mid_upload_an_outage_and_other_worker_counts(tcm, s3_server, bucket, on_cluster, tmp_path):
    data, run = make_shards(tmp_path, 300, destination=f"{bucket}/data"), f"{bucket}/run"
    start = make_model(tmp_path / "start", "mlp", width=768, blocks=3)

    def flags(steps, *more, run=run):
        return [
            "stage2",
            *quick(data, run, start, steps=steps),
            "--checkpoint-every",
            5,
            "--learning-rate",
            1e-4,
            *more,
        ]

    def uploading():
        started = [
            int(step) for step in re.findall(r"step-(\d+)-", " ".join(storage.list_files(f"{run}/stage2/checkpoints")))
        ]
        return max(started, default=0) > newest_step(run) > 0

    with Process(tmp_path / "log", *flags(10**6, "--workers", 2, "--shard-state", True)) as job:
        job.until(uploading)
        kill(*on_cluster.processes(WORKER), job.process)
    saved = newest_step(run)
    with Process(tmp_path / "log", *flags(saved + 30, "--workers", 1)) as job:
        job.until(lambda: newest_step(run) > saved and uploading())
        s3_server.stop()
        time.sleep(30)
        s3_server.start()
        assert f"resuming at step {saved}" in job.finish() and "restarted" not in job.output
    embedded = os.environ | {"RAY_ADDRESS": "local"}  # the shared cluster has two CPUs
    run_process(tmp_path / "log", *flags(saved + 40, "--workers", 3, "--shard-state", True), env=embedded)
    tcm(*flags(saved + 40, "--no-ray", run=tmp_path / "whole"))
    apart = departure(f"{run}/stage2/last", tmp_path / "whole/stage2/last", start)
    print(f"killed in an upload after step {saved}; apart by {apart}")
    assert apart < ROUNDING
    assert_each_step_once(run, 2, saved + 40)
    assert len({name.split("/")[0] for name in storage.list_files(f"{run}/stage2/checkpoints")}) == 2


def test_the_autoscaler_goes_from_zero_to_two_nodes_and_back(shards, models, tmp_path):
    head_id = "f" * 51 + "0" * 5
    provider = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    }
    provider |= dict.fromkeys(
        ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple"], True
    )
    worker = {
        "resources": {"CPU": 1, "object_store_memory": 10**8},
        "node_config": {},
        "min_workers": 0,
        "max_workers": 2,
    }
    types = {"ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}, "worker": worker}
    run = {"data": shards, "run": str(tmp_path / "run"), "init": models["mlp"], "workers": 2, "max_steps": 20}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(run | {"eval_samples": 8}))
    environment = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "TCM_CONFIG": str(tmp_path / "run.yaml")}
    environment |= {"RAY_CLOUD_INSTANCE_ID": head_id, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head_id}
    head = RayHead(0, dashboard=True, flags=[f"--autoscaling-config={tmp_path}/cluster.yaml"], environment=environment)
    provider |= {"head_node_id": head_id, "gcs_address": head.client_environment["RAY_ADDRESS"]}
    cluster = {"cluster_name": "fake", "max_workers": 2, "idle_timeout_minutes": 0.3, "provider": provider, "auth": {}}
    cluster |= {"available_node_types": types, "head_node_type": "ray.head.default"}
    cluster |= {"file_mounts": {}, "cluster_synced_files": [], "initialization_commands": []}
    cluster |= {
        f"{name}_commands": [] for name in ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
    }
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
    with head:
        assert len(head.processes("raylet/raylet")) == 1
        assert "2 × cpu" in head.submit("--", "python", "jobs/stage2.py")
        assert len(head.processes("raylet/raylet")) == 3
        wait_for(lambda: len(head.processes("raylet/raylet")) == 1, 120)
        refused = Process(
            tmp_path / "log", "stage2", "--workers", 3, "--restart", env=head.environment | head.client_environment
        )
        assert "can never have more than 2" in refused.finish(1)


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces that reach only each other: neither has a default route."""
    names = [f"tcm-{uuid.uuid4().hex[:6]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [
            f"-n {name} {action}"
            for action in (f"addr add 10.77.0.{number}/24 dev link0", "link set link0 up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@needs_seaweed
@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() or not shutil.which("ip"), reason="needs root and iproute2")
def test_two_nodes_read_their_shares_and_one_carries_on_alone(tcm, tmp_path):
    np.savez(tmp_path / "images.npz", noise_images(20_000), np.arange(20_000) % 3)
    start, server = make_model(tmp_path / "start", "mlp"), S3Server(tmp_path)
    (tmp_path / "private").mkdir()
    head = RayHead(1, flags=["--node-ip-address=10.77.0.1"])
    address = head.client_environment["RAY_ADDRESS"].replace("127.0.0.1", "10.77.0.1")
    head.environment |= {"GLOO_SOCKET_IFNAME": "link0", "AWS_ENDPOINT_URL": f"http://10.77.0.1:{server.ports[0]}"}
    head.environment |= {"TCM_CACHE": f"{tmp_path}/cache1", "RAY_health_check_period_ms": "1000"}
    del head.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]

    def flags(data, run, steps):
        return ["stage2", *quick(data, run, start, steps=steps, batch=256), "--learning-rate", 1e-4, "--log-every", 20]

    with two_hosts() as (first, second), contextlib.ExitStack() as running:

        def launch(command, environment):
            process = subprocess.Popen(
                command, env=environment, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            running.callback(end_tree, process)
            return process

        def python(code):
            return subprocess.run(
                [*first, sys.executable, "-c", code], env=head.environment, capture_output=True, text=True
            )

        launch([*first, "nice", "-n", "19", *server.command("10.77.0.1")], head.environment)
        wait_for(lambda: not python("import boto3; boto3.client('s3').create_bucket(Bucket='tests')").returncode, 90)
        head.command = [*first, *head.command]
        running.enter_context(head)
        node = f"mount -t tmpfs none {tmp_path}/private && exec {RAY} start --block --address={address} "
        node += "--node-ip-address=10.77.0.2 --num-cpus=1 --object-store-memory=100000000"
        other = launch([*second, "sh", "-c", node], head.environment | {"TCM_CACHE": f"{tmp_path}/cache2"})
        wait_for(lambda: len(processes_below(other.pid, "python")) >= 3)
        here = {"prefix": first, "env": head.environment | {"RAY_ADDRESS": address}}
        data, run, log = "s3://tests/data", "s3://tests/run", tmp_path / "log"
        run_process(log, "prepare", tmp_path / "images.npz", data, "--size", 8, "--shard-samples", 2000, **here)
        assert "other nodes cannot see it" in run_process(log, *flags(data, tmp_path / "private", 9), status=1, **here)

        assert "2 × cpu" in run_process(log, *flags(data, run, 100), "--workers", 2, "--shard-state", True, **here)
        cached = [next(tmp_path.glob(f"cache{n}/blocks/*.blocks")).stat().st_blocks * 512 for n in (1, 2)]
        print("shares of the data on each node:", [round(size / sum(cached), 3) for size in cached])
        assert all(0.45 < size / (20_000 / 128 * 28_672) < 0.55 for size in cached)  # a block takes seven pages

        elastic = [*flags(data, run, 10**6), "--workers", 2, "--min-workers", 1, "--eval-every", 10**6]
        with Process(log, *elastic, **here) as job:
            job.until(lambda: "2 × cpu" in job.output)
            end_tree(other)
            job.until(lambda: "1 × cpu" in job.output)
            job.process.send_signal(signal.SIGINT)
            last = int(re.search(r"saved at step ([\d,]+)", job.finish(130))[1].replace(",", "")) + 1
        run_process(log, *flags(data, run, last), "--no-ray", **here)
        assert not python(
            f"from tcm_ray.models import model_folder as m; m.copy('{run}/stage2/last', '{tmp_path}/ours')"
        ).returncode
    tcm("prepare", tmp_path / "images.npz", tmp_path / "data", "--size", 8)
    tcm(*flags(tmp_path / "data", tmp_path / "whole", last), "--no-ray")
    assert model_folder.read_info(f"{tmp_path}/ours").step == 100 + last
    assert departure(tmp_path / "ours", tmp_path / "whole/stage2/last", start) < ROUNDING
