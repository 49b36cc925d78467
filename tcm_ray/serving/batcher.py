"""Draws whatever is waiting in one batch, in a thread of its own. A lone request never waits for company."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tcm_ray.models.generator import Generator, SampleRequest

MAX_WAITING_REQUESTS = 128
MAX_BACKLOG_SECONDS = 10


class OverloadedError(Exception):
    """Too much work is waiting."""

    def __init__(self, retry_seconds: int) -> None:
        self.retry_seconds = retry_seconds


@dataclass(eq=False)
class _Request:
    generator: Generator  # the one that checked the orders, even if a newer one has arrived since
    samples: list[SampleRequest]
    done: asyncio.Future[list[np.ndarray]]
    images: list[np.ndarray] = field(default_factory=list)

    @property
    def calls_left(self) -> int:
        return (len(self.samples) - len(self.images)) * self.samples[0].steps

    def settle(self, error: Exception | None = None) -> None:
        def settle_in_loop() -> None:
            if not self.done.done():
                self.done.set_exception(error) if error else self.done.set_result(self.images)

        with contextlib.suppress(RuntimeError):  # the loop has closed
            self.done.get_loop().call_soon_threadsafe(settle_in_loop)


class Batcher:
    """The queue of requests, and the thread that draws them."""

    def __init__(self, on_batch: Callable[[int, float], None] = lambda images, seconds: None) -> None:
        self._waiting: list[_Request] = []
        self._changed = threading.Condition()
        self._seconds_a_call = 0.0
        self._on_batch = on_batch
        threading.Thread(target=self._work, daemon=True, name="tcm-batcher").start()

    async def draw(self, generator: Generator, samples: list[SampleRequest]) -> list[np.ndarray]:
        request = _Request(generator, samples, asyncio.get_running_loop().create_future())
        with self._changed:
            backlog = self._seconds_a_call * sum(other.calls_left for other in self._waiting)
            if len(self._waiting) >= MAX_WAITING_REQUESTS or backlog > MAX_BACKLOG_SECONDS:
                raise OverloadedError(max(math.ceil(backlog / 2), 1))
            self._waiting.append(request)
            self._changed.notify()
        try:
            return await request.done
        finally:  # also when the client hangs up, so that the rest of its images are never drawn
            self._forget(request)

    def _forget(self, request: _Request) -> None:
        with self._changed, contextlib.suppress(ValueError):
            self._waiting.remove(request)

    def _next_batch(self) -> list[tuple[_Request, int]]:
        """The oldest requests' next images. The room is shared out evenly, so a large request holds up nobody."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            generator = self._waiting[0].generator
            requests = [request for request in self._waiting if request.generator is generator][: generator.batch_size]
        shares = []
        room = generator.batch_size
        for place, request in enumerate(sorted(requests, key=lambda r: len(r.samples) - len(r.images))):
            share = min(len(request.samples) - len(request.images), room // (len(requests) - place))
            shares.append((request, share))
            room -= share
        return shares

    def _work(self) -> None:
        while True:
            self._draw_batch(self._next_batch())

    def _draw_batch(self, shares: list[tuple[_Request, int]]) -> None:
        samples = [sample for request, share in shares for sample in request.samples[len(request.images) :][:share]]
        started = time.perf_counter()
        failure = None
        try:
            images = list(shares[0][0].generator.draw(samples))
        except Exception as error:  # the orders were checked, so this is the hardware's; the thread must live on
            images = []
            failure = error
        seconds = time.perf_counter() - started
        self._seconds_a_call = seconds / sum(sample.steps for sample in samples)
        self._on_batch(len(images), seconds)
        for request, share in shares:
            request.images += images[:share]
            del images[:share]
            if failure or not request.calls_left:
                self._forget(request)
                request.settle(failure)
