"""Our service over HTTP, beside the model's own time and a plain unbatched Serve deployment."""

import asyncio
import itertools
import socket
import statistics
import time
from collections.abc import Iterator

import aiohttp

from tcm_ray.benchmarks import Inputs, Result, seconds
from tcm_ray.benchmarks.plain import lively
from tcm_ray.cluster.connection import connected
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.models.generator import Generator
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import BuiltInSpec
from tcm_ray.runtime.hardware import keep_freed_memory

_STAND_IN = BuiltInSpec(kind="ddpmpp", size=32, channels=3, width=128, multipliers=(1, 2, 2), blocks=3, attention=(16,))
_SECONDS = 8


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


async def _load(port: int, clients: int, duration: float) -> tuple[float, float]:
    """Requests a second and their median seconds, from clients that each wait for their answer."""
    waits = list[float]()
    seeds = itertools.count()
    began = time.perf_counter()

    async def client(session: aiohttp.ClientSession) -> None:
        while (started := time.perf_counter()) < began + duration:
            async with session.post(f"http://127.0.0.1:{port}/generate", json={"seeds": [next(seeds)]}) as response:
                await response.read()
            waits.append(time.perf_counter() - started)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return len(waits) / (time.perf_counter() - began), statistics.median(waits)


def _measure(port: int) -> tuple[float, float]:
    """A lone request's milliseconds, and the rate with 32 clients."""
    asyncio.run(_load(port, 8, 2))
    return 1000 * asyncio.run(_load(port, 1, _SECONDS / 2))[1], asyncio.run(_load(port, 32, _SECONDS))[0]


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the server's latency and rates."""
    model = storage.absolute(inputs.model or f"{inputs.scratch}/generator")
    if not inputs.model:
        model_folder.save(model, ModelInfo(stage="stage1", backbone=_STAND_IN), lively(_STAND_IN).state_dict())
    keep_freed_memory()  # as a replica does
    generator = Generator.load(model)
    own_time = 1000 * seconds(lambda: generator.sample([0]), 30, 5)
    batched = 32 / seconds(lambda: generator.sample(range(32)), 3, 1)
    port = next(filter(_is_free, range(8100, 9000)))  # below the ports that the kernel hands to Ray meanwhile
    with connected():
        from tcm_ray.cluster import plain_serving, serving

        try:
            serving.start({"model": model, "max_replicas": 1}, "127.0.0.1", port)
            lone, rate = _measure(port)
            beside_ray = 1000 * seconds(lambda: generator.sample([0]), 30, 5)
            serving.stop()
            plain_serving.start(model, port)
            plain_lone, plain_rate = _measure(port)
        finally:
            serving.stop()
    details = {"model_ms": round(own_time, 1), "overhead_ms": round(lone - own_time, 1)}
    details["model_beside_idle_ray_ms"] = round(beside_ray, 1)
    results = [
        Result("lone-request", lone, plain_lone, "ms", details, lower_is_better=True),
        Result("32-clients", rate, plain_rate, "images/s"),
        Result("batched-rate", rate, batched, "images/s", {"against": "Generator.sample"}),
    ]
    yield from (result for result in results if result.name in inputs.names)
