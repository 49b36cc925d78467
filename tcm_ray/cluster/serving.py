"""The generator as a Ray Serve application."""

import asyncio
import logging
import os
from collections.abc import Callable
from typing import Any

from ray import serve
from ray.serve import metrics
from ray.serve.config import BackpressureConfig

from tcm_ray.cluster import capacity, context
from tcm_ray.cluster.connection import existing_address
from tcm_ray.config.sections import Count, SamplingPrecision
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.documents import Record
from tcm_ray.serving.gate import digest

APPLICATION = "tcm"
_CPUS_A_REPLICA = 4
_ONGOING_REQUESTS = 256  # above the batcher's own limit, so that it sees enough to batch and does the refusing


class Arguments(Record):
    """The `args` of a Serve config."""

    model: str
    min_replicas: Count = 1
    max_replicas: Count | None = None
    precision: SamplingPrecision = "float32"
    watch_seconds: float = 5


@serve.ingress()
class Replica:
    """One copy of the model behind the routes."""

    def __init__(
        self,
        precision: SamplingPrecision,
        threads: int,
        watch_seconds: float,
        token_digest: str | None,
        model: str,
        install: Callable[[], None],
    ) -> None:
        import torch

        from tcm_ray.runtime.hardware import keep_freed_memory
        from tcm_ray.serving.api import make_app
        from tcm_ray.serving.batcher import Batcher
        from tcm_ray.serving.model import ServedModel

        install()
        torch.set_num_threads(threads)
        keep_freed_memory()
        images = metrics.Counter("tcm_images", "Images drawn.")
        refused = metrics.Counter("tcm_overloaded_requests", "Requests refused for overload.")
        sizes = metrics.Histogram("tcm_batch_images", "Images in a batch.", [1, 2, 4, 8, 16, 32, 64, 128, 256])
        times = metrics.Histogram("tcm_batch_seconds", "Time to draw a batch.", [0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10])

        def count(drawn: int, seconds: float) -> None:
            if drawn:
                images.inc(drawn)
                sizes.observe(drawn)
                times.observe(seconds)

        self._model = ServedModel(model, precision)
        if watch_seconds:
            self._model.watch(watch_seconds)
        self._app = make_app(self._model, Batcher(count), token_digest, refused.inc)

    async def reconfigure(self, config: dict[str, str]) -> None:
        """Serve calls this with a config's `user_config`, and keeps the replica running."""
        await asyncio.to_thread(self._model.reload, storage.absolute(config["model"]))

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def application(args: dict[str, Any]) -> serve.Application:
    """The builder that a Serve config names. The token is TCM_TOKEN; without one, only loopback is served."""
    arguments = Arguments.checked("the application's args", **args)
    groups = capacity.node_groups()
    gpus, cpus = (sum(getattr(group, kind) * group.nodes for group in groups) for kind in ("gpus", "cpus"))
    most = max(arguments.max_replicas or min(gpus or cpus // _CPUS_A_REPLICA, 64), arguments.min_replicas)
    capacity.request(groups, arguments.min_replicas, None)
    request = capacity.request(groups, 1, None, jobs=most)
    token = os.environ.get("TCM_TOKEN", "").strip()
    deployment = serve.deployment(
        Replica,
        name="generator",
        ray_actor_options={"num_cpus": request.threads, "num_gpus": int(request.gpu)},
        autoscaling_config={
            "min_replicas": arguments.min_replicas,
            "max_replicas": max(request.jobs_at_once, arguments.min_replicas),
            "target_ongoing_requests": 16,
            "upscale_delay_s": 10,
        },
        max_ongoing_requests=_ONGOING_REQUESTS,
        max_queued_requests=_ONGOING_REQUESTS,
        backpressure_config=BackpressureConfig(retry_after_s=1),
        health_check_period_s=2,
        logging_config={"enable_access_log": False},
    )
    location = storage.absolute(arguments.model)
    return deployment.bind(
        arguments.precision,
        request.threads,
        arguments.watch_seconds,
        digest(token) if token else None,
        location,
        context.capture(),
    )


def start(arguments: dict[str, Any], host: str, port: int) -> None:
    """Deploys the application, and returns when it answers."""
    run(application(arguments), host, port)


def run(built: serve.Application, host: str, port: int) -> None:
    """Returns when a replica is warm."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    try:
        serve.start("HeadOnly", {"host": host, "port": port}, logging_config=quiet)
        serve.run(built, name=APPLICATION)
    except RuntimeError as error:
        raise TcmError(f"the service did not start: {str(error).strip().splitlines()[-1]}") from error


def stop() -> None:
    """Leaves a cluster's other applications running."""
    serve.delete(APPLICATION)
    if existing_address() and not serve.status().applications:  # an embedded cluster ends by itself
        serve.shutdown()
