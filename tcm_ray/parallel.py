"""An ordered map over processes that keeps only a few tasks in flight, so memory stays flat."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tcm_ray.errors import TcmError

T = TypeVar("T")


@dataclass(frozen=True)
class Pool:
    submit: Callable[..., Future[Any]]
    in_flight: int
    shares_disk: bool = True

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        tasks = iter(tasks)
        first = list(itertools.islice(tasks, 2))
        if len(first) < 2:  # not worth starting a process
            yield from itertools.starmap(function, first)
            return
        running: deque[Future[T]] = deque()
        for task in itertools.chain(first, tasks):
            running.append(self.submit(function, *task))
            if len(running) >= self.in_flight:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _follow_parent() -> None:
    """The parent handles Ctrl-C, and if it is killed its workers must not linger."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


@contextmanager
def local_pool(processes: int | None = None) -> Iterator[Pool]:
    processes = processes or cores()
    executor = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield Pool(executor.submit, 2 * processes + 1)
    except BrokenProcessPool as error:
        raise TcmError("a helper process died; the machine may be out of memory") from error
    finally:
        executor.shutdown(cancel_futures=True)
