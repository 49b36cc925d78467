"""An ordered map over processes that keeps only a few tasks in flight, so memory stays flat."""

import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tcm_ray.errors import TcmError

T = TypeVar("T")


@dataclass(frozen=True)
class Pool:
    """Somewhere to run tasks, and how many to have there at once."""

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
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _follow_parent(parent: int) -> None:
    """The parent handles Ctrl-C, and if it is killed its workers must not linger."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def local_pool(processes: int | None = None) -> Iterator[Pool]:
    """This machine's cores. Unlike multiprocessing's, loky's processes do not run the caller's script again."""
    from joblib.externals import loky

    processes = processes or cores()
    executor = loky.ProcessPoolExecutor(processes, initializer=_follow_parent, initargs=(os.getpid(),))
    try:
        yield Pool(executor.submit, 2 * processes + 1)
    except BrokenProcessPool as error:
        raise TcmError("a helper process died; the machine may be out of memory") from error
    finally:
        executor.shutdown(kill_workers=True)
