"""Keeps a second live job out of a run folder. The holder renews a file; one that has stopped changing is free."""

import contextlib
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import psutil

from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say
from tcm_ray.io.documents import Document

NAME = "lease.json"
RENEW_SECONDS = 3.0
_MISSED_RENEWALS = 5


class Lease(Document):
    token: str
    host: str
    process: int
    started: float
    renewals: int = 0


def _host() -> str:
    """Containers can share a name and a boot, but not these and their process numbers."""
    namespace = os.readlink("/proc/self/ns/pid") if psutil.LINUX else ""
    return f"{socket.gethostname()} {namespace}".strip()


def _read(location: str) -> Lease | None:
    try:
        return Lease.read(location)
    except MissingError:
        return None


def _is_live(location: str, lease: Lease) -> bool:
    if lease.host == _host():
        try:
            process = psutil.Process(lease.process)
            return abs(process.create_time() - lease.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
    say(f"{location}: held from another machine; watching whether that job is alive")
    for _ in range(_MISSED_RENEWALS):  # no clocks are compared
        time.sleep(RENEW_SECONDS)
        if (now := _read(location)) != lease:
            return now is not None
    return False


@contextlib.contextmanager
def hold(run: str) -> Iterator[None]:
    location = storage.join(run, NAME)

    def refuse(other: Lease) -> TcmError:
        return TcmError(f"{run}: another job is using this run folder (process {other.process} on {other.host})")

    if (other := _read(location)) and _is_live(location, other):
        raise refuse(other)
    ours = Lease(token=uuid.uuid4().hex, host=_host(), process=os.getpid(), started=psutil.Process().create_time())
    ours.write(location)
    time.sleep(0.5 if storage.is_remote(run) else 0.05)  # of two jobs that start together, the later write wins
    if (other := _read(location)) and other.token != ours.token:
        raise refuse(other)
    released, renewing = threading.Event(), threading.Lock()

    def renew() -> None:
        renewals = 0
        while not released.wait(RENEW_SECONDS):
            with renewing, contextlib.suppress(TcmError):
                if (other := _read(location)) and other.token != ours.token:
                    say(f"error: {refuse(other)}; it took over while this one could not be heard")
                    os.kill(os.getpid(), signal.SIGKILL)  # saving first would write into the other job's folder
                renewals += 1
                if not released.is_set():
                    ours.changed(renewals=renewals).write(location)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with renewing, contextlib.suppress(TcmError):
            storage.remove(location)
