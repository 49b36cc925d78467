"""Runs a function on Ray Train workers. Ray starts and restarts them; the function owns its state."""

import errno
import logging
import tempfile
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer, get_device
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tcm_ray.cluster import capacity, context, rendezvous
from tcm_ray.cluster.event_queue import POLL_SECONDS, EventQueue, Sender
from tcm_ray.errors import DivergedError, StoppedError, TcmError, describe
from tcm_ray.io import s3, storage
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training.background import Background
from tcm_ray.training.events import Event, Events, Logged, Note

T = TypeVar("T")
_PATIENT_SECONDS = 60


def run[T](
    function: Callable[[ProcessGroup, Events], T],
    request: capacity.Request,
    listener: Events,
    shared_paths: list[str],
    max_failures: int,
    await_verdicts: bool = False,
) -> T:
    """Returns the leader's result. With `await_verdicts`, the workers wait until the listener has had each score."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    paths = [path for path in shared_paths if not storage.is_remote(path)]
    capacity.check_live_nodes_see(paths)
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    queue = EventQueue.options(scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    install = context.capture()

    def work() -> None:
        install()
        _work(function, queue, threads, paths, await_verdicts)

    threads = request.threads
    elastic = request.least_workers < request.workers
    workers: Any = (request.least_workers, request.workers) if elastic else request.workers
    with tempfile.TemporaryDirectory(prefix="tcm-train-", ignore_cleanup_errors=True) as bookkeeping:
        trainer = TorchTrainer(
            work,
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers,
                use_gpu=request.gpu,
                resources_per_worker={"CPU": request.threads} | ({"GPU": 1} if request.gpu else {}),
            ),
            torch_config=rendezvous.torch_config(request.gpu, bookkeeping),
            run_config=ray.train.RunConfig(
                storage_path=bookkeeping, failure_config=ray.train.FailureConfig(max_failures=max_failures)
            ),
        )
        fitting = Background()  # off the main thread, where Ray Train would take Ctrl-C for itself
        fitting.start(trainer.fit)
        return _listen(queue, fitting, listener, request)


def _listen(queue: Any, fitting: Background, listener: Events, request: capacity.Request) -> Any:
    handled = 0
    began = time.monotonic()
    waiting = True
    while True:
        running = fitting.busy
        stop = listener.stop_requested()
        received, ending, attempts = ray.get(queue.collect.remote(handled, stop))
        for event in received:
            listener.emit(event)
        handled += len(received)
        if ending and (not running or _is_one_workers(ending[0])):
            if isinstance(ending[0], TcmError):
                raise ending[0]
            return ending[0]
        if stop and not attempts:
            raise StoppedError("stopped before any worker had started")
        if not running:
            try:
                fitting.wait()
            except ray.train.TrainingFailedError as error:
                reason = str(error).strip().splitlines()[-1]
                raise TcmError(f"the workers failed more often than --max-failures allows: {reason}") from error
            raise TcmError("the workers ended without a result")
        if waiting and not attempts and time.monotonic() - began > _PATIENT_SECONDS:
            waiting = False
            listener.emit(Note(f"still waiting for {request.least_workers} workers; `ray status` shows why"))
        if not any(
            isinstance(event, Logged) and event.pictures for event in received
        ):  # the process group may be waiting
            time.sleep(POLL_SECONDS)


def _is_one_workers(outcome: Any) -> bool:
    """A whole process group stops or diverges together. Any other error may leave the rest waiting."""
    return isinstance(outcome, TcmError) and not isinstance(outcome, StoppedError | DivergedError)


def _work(
    function: Callable[[ProcessGroup, Events], Any], queue: Any, threads: int, paths: list[str], waits: bool
) -> None:
    torch.set_num_threads(threads)
    s3.expect_server()
    group = ProcessGroup.of_process_group(get_device())
    if not all(group.gather(ray.get(queue.begin.remote(group.is_leader)))):
        return
    sender = Sender(queue) if group.is_leader else None

    def emit(event: Event) -> None:
        if sender:
            sender.emit(event)
        if isinstance(event, Logged) and event.pictures:
            ray.train.report({name: value for name, value in event.row.items() if isinstance(value, int | float)})
            if sender and waits:
                sender.await_driver()

    try:
        capacity.check_visible(paths)
        outcome = function(group, Events(emit, lambda: bool(sender and sender.stop)))
    except TcmError as error:
        outcome = error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        outcome = TcmError(describe(error))
    except torch.OutOfMemoryError:
        outcome = TcmError("a GPU ran out of memory; lower --micro-batch, or pass --recompute")
    except Exception as error:
        description = describe(error)
        if group.is_leader and not any(library in description.lower() for library in ("gloo", "nccl")):  # a peer died
            ray.get(queue.crashed.remote(description))
        raise
    finally:
        if sender:
            sender.close()
    if group.is_leader or _is_one_workers(outcome):
        ray.get(queue.end.remote(outcome))
    if _is_one_workers(outcome):
        raise outcome
