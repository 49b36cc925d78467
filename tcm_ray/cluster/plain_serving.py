"""The benchmark's baseline: a Serve deployment with Ray's defaults that draws each request by itself."""

import base64
from typing import Any

from ray import serve
from starlette.requests import Request

from tcm_ray.cluster import capacity, serving
from tcm_ray.io import pictures


class _Plain:
    def __init__(self, model: str, threads: int) -> None:
        import torch

        from tcm_ray.models.generator import Generator

        torch.set_num_threads(threads)
        self._generator = Generator.load(model)

    async def __call__(self, request: Request) -> dict[str, Any]:
        images = self._generator.sample((await request.json())["seeds"])
        return {"images": [base64.b64encode(pictures.png(image)).decode() for image in images]}


def start(model: str, port: int) -> None:
    """Deploys the baseline on loopback."""
    request = capacity.request(capacity.node_groups(), 1, None)
    options = {"num_cpus": request.threads, "num_gpus": int(request.gpu)}
    deployment = serve.deployment(_Plain, ray_actor_options=options, logging_config={"enable_access_log": False})
    serving.run(deployment.bind(model, request.threads), "127.0.0.1", port)
