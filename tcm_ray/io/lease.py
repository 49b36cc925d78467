"""Keeps a second live job out of a folder. The holder renews a file; one that has stopped changing is free."""

import contextlib
import functools
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import psutil

from tcm_ray.errors import LeaseLostError, MissingError, TcmError
from tcm_ray.io import fences, storage
from tcm_ray.io.console import say, warn
from tcm_ray.io.documents import Document

NAME = "lease.json"
RENEW_SECONDS = 3.0
_MISSED_RENEWALS = 5


class Lease(Document):
    """lease.json."""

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


def _check_held(folder: str, token: str) -> None:
    other = _read(storage.join(folder, NAME))
    if other is None or other.token != token:
        raise LeaseLostError(
            f"{folder}: another job took this folder over while this one was paused or cut off; this one has ended "
            "without writing anything more"
        )


def _keep_renewing(location: str, ours: Lease, released: threading.Event, renewing: threading.Lock) -> None:
    failing = False
    while not released.wait(RENEW_SECONDS):
        ours = ours.changed(renewals=ours.renewals + 1)
        try:
            with renewing:
                if not released.is_set():
                    ours.write(location)
            failing = False
        except LeaseLostError:
            return  # the job's own next write ends it
        except TcmError as error:
            if not failing:
                warn(f"the lease cannot be renewed, so another job could take over: {error}")
            failing = True


@contextlib.contextmanager
def hold(folder: str) -> Iterator[None]:
    """Takes the folder, or refuses if a live job has it. Every write below it then checks that it is still ours."""
    location = storage.join(folder, NAME)

    def refuse(other: Lease) -> TcmError:
        return TcmError(f"{folder}: another job is using this folder (process {other.process} on {other.host})")

    if (before := _read(location)) and _is_live(location, before):
        raise refuse(before)
    ours = Lease(token=uuid.uuid4().hex, host=_host(), process=os.getpid(), started=psutil.Process().create_time())
    made = [] if storage.is_remote(folder) else [path for path in Path(location).parents if not path.exists()]
    released = threading.Event()
    renewing = threading.Lock()
    try:
        ours.write(location)
        time.sleep(0.5 if storage.is_remote(folder) else 0.05)  # of two jobs that start together, the later write wins
        if (other := _read(location)) and other.token != ours.token:
            raise refuse(other)
        if before:
            storage.remove_partial_files(folder)
        with fences.around(folder, functools.partial(_check_held, folder, ours.token)):
            threading.Thread(target=_keep_renewing, args=(location, ours, released, renewing), daemon=True).start()
            try:
                yield
            finally:
                released.set()
                with renewing, contextlib.suppress(TcmError):
                    storage.remove(location)
    finally:
        with contextlib.suppress(OSError):  # a refused job leaves no empty folders
            for path in made:
                path.rmdir()
