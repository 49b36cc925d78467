"""How a job's workers find each other."""

import os
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

_PEER_TIMEOUT_SECONDS = 900  # longer than the S3 outage that a worker sits out


def torch_config(gpu: bool, scratch: str) -> TorchConfig:
    """Torch's TCP store listens on every interface and asks DNS about its peers, so one machine uses a file."""
    if ray.util.get_node_ip_address() in ("127.0.0.1", "::1"):
        return _ThroughFile("nccl" if gpu else "gloo", timeout_s=_PEER_TIMEOUT_SECONDS, folder=scratch)
    return TorchConfig(timeout_s=_PEER_TIMEOUT_SECONDS)


@dataclass
class _ThroughFile(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address = f"file://{backend_config.folder}/{uuid.uuid4().hex}"
        size = len(worker_group)
        joining = (backend_config.backend, address, size)
        ray.get([worker_group.execute_single_async(rank, _join, rank, *joining) for rank in range(size)])


def _join(rank: int, backend: str, address: str, size: int) -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, address, timedelta(seconds=_PEER_TIMEOUT_SECONDS), size, rank)
