"""What a cluster can give, now or by scaling up, and what a job should ask of it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tcm_ray.errors import TcmError
from tcm_ray.io import storage

_UNBOUNDED = 10_000
_THREADS_BESIDE_A_GPU = 4


class NodeGroup(NamedTuple):
    """Nodes of one kind: what each has, and how many there can be."""

    cpus: int
    gpus: int
    nodes: int


@dataclass(frozen=True)
class Request:
    """What a job asks of the cluster."""

    workers: int
    least_workers: int
    gpu: bool
    threads: int  # CPUs for each worker
    jobs_at_once: int = 1


def node_groups() -> list[NodeGroup]:
    """The autoscaler's limits where there is one, and the live nodes where not."""
    live = [_group(node["Resources"], 1) for node in ray.nodes() if node["Alive"]]
    return max(stated_limits() or _autoscaler_limits(), live, key=lambda g: (_slots(g, True, 1), _slots(g, False, 1)))


def _group(resources: dict[str, float], nodes: int) -> NodeGroup:
    return NodeGroup(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)), nodes)


def stated_limits() -> list[NodeGroup]:
    """For autoscalers that run elsewhere, as KubeRay's does."""
    groups = os.environ.get("TCM_NODE_GROUPS", "").split()
    if not all(re.fullmatch(r"\d+,\d+,\d+", group) for group in groups):
        raise TcmError("TCM_NODE_GROUPS: expected CPUS,GPUS,NODES for each kind of node, with spaces between kinds")
    return [NodeGroup(*map(int, group.split(","))) for group in groups]


def _autoscaler_limits() -> list[NodeGroup]:
    """Ray has no call that gives them, so they are read from the file that the head's autoscaler was started with."""
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    for process in psutil.process_iter(["cmdline", "cwd"]):
        arguments = process.info["cmdline"] or []
        files = [argument.partition("=")[2] for argument in arguments if argument.startswith("--autoscaling-config=")]
        if files and ours in arguments:
            config = yaml.safe_load(Path(process.info["cwd"] or "", os.path.expanduser(files[0])).read_bytes())
            most = config.get("max_workers", _UNBOUNDED)
            return [
                _group(
                    kind.get("resources", {}),
                    min(kind.get("max_workers", most), most) + (name == config["head_node_type"]),
                )
                for name, kind in config["available_node_types"].items()
            ]
    return []


def _slots(groups: list[NodeGroup], gpu: bool, threads: int) -> int:
    return sum(group.nodes * min(group.cpus // threads, group.gpus if gpu else _UNBOUNDED) for group in groups)


def request(groups: list[NodeGroup], workers: int | None, least_workers: int | None, jobs: int = 1) -> Request:
    """For up to `jobs` equal jobs side by side. A lone job takes every GPU unless told otherwise."""
    gpu = _slots(groups, True, 1) > 0
    slots = _slots(groups, gpu, 1)
    workers = workers or max(slots if gpu and jobs == 1 and slots < _UNBOUNDED else 1, least_workers or 1)
    least = least_workers or workers
    if least > slots:
        kind = "GPU" if gpu else "CPU"
        raise TcmError(f"{least} workers need {least} {kind}s, and this cluster can never have more than {slots}")
    at_once = max(min(jobs, slots // workers), 1)
    most = _THREADS_BESIDE_A_GPU if gpu else max(group.cpus for group in groups)
    wanted = min(workers * at_once, slots)
    threads = next(threads for threads in range(most, 0, -1) if _slots(groups, gpu, threads) >= wanted)
    return Request(workers, least, gpu, threads, at_once)


def check_visible(paths: list[str]) -> None:
    """Run on a worker's node, with local paths that exist on the driver's."""
    for path in paths:
        if not os.path.exists(path):
            raise TcmError(
                f"{storage.parent(path)}: is on one node's own disk, and other nodes cannot see it; "
                "use an s3:// location or a file system that every node mounts"
            )


def check_live_nodes_see(paths: list[str]) -> None:
    """Refuses local paths that another node lacks."""
    others = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != ray.get_runtime_context().get_node_id()]
    check = ray.remote(num_cpus=0)(check_visible)
    placed = [check.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)) for node in others]
    try:
        ray.get([task.remote(paths) for task in placed if paths])
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
