"""Joins the Ray cluster that is there, or starts one that stays on this machine.

Ray reads its switches when it is imported, so modules that import it are loaded only inside `connected`.
"""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcm_ray.errors import TcmError
from tcm_ray.runtime.parallel import Pool, cores, local_pool

LOCAL_SWITCHES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback, with no route lookup towards a public address
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one process fewer to start
    "RAY_worker_niceness": "0",  # or every other process interrupts the threads that compute in step
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",  # on one machine, Serve's housekeeping competes with the model
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
}
_SHARED_WITH_WORKERS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_DEFAULT_REGION", "WANDB_MODE")  # no secrets
_PREFERENCES = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "1", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray keeps the first that it reads
_embedded = threading.Event()


def _is_connected() -> bool:
    return bool(sys.modules.get("ray") and sys.modules["ray"].is_initialized())


def existing_address() -> str | None:
    """The caller's cluster, the one that `ray job submit` or RAY_ADDRESS names, or one that `ray start` left here."""
    if _is_connected() and not _embedded.is_set():
        return sys.modules["ray"].get_runtime_context().gcs_address
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    root = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    try:
        address = Path(root, "ray", "ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host, int(port)), timeout=2).close()
    except (OSError, ValueError):
        return None
    return address


def write_private_home(folder: str) -> None:
    """A head asks the cloud metadata addresses which cloud it is on, unless its home folder holds this file."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")


@contextlib.contextmanager
def connected(least_cpus: int = 1, **embedded_options: Any) -> Iterator[None]:
    """Connects to Ray for the block. A connection that the caller has made is used, and left open."""
    if importlib.util.find_spec("ray") is None:
        raise TcmError("Ray is not installed; install it, or pass --no-ray where the command has it")
    if _is_connected():
        yield
        return
    address = existing_address()
    os.environ.update(_PREFERENCES | os.environ | ({} if address else LOCAL_SWITCHES))
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray installs a handler, and leaves it
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address:
            _join(address)
        else:
            stack.enter_context(_on_loopback())
            _embed(stack.enter_context(tempfile.TemporaryDirectory(prefix="tcm-home-")), least_cpus, embedded_options)
        stack.callback(sys.modules["ray"].shutdown)
        yield


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Sets the one switch that Ray reads as it is imported, which the caller may have done, or may do again later."""
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    before = (
        sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER
        if "ray" in sys.modules
        else sys.platform == "linux"
    )
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False
    _embedded.set()
    try:
        yield
    finally:
        _embedded.clear()
        ray_constants.ENABLE_RAY_CLUSTER = before


def _join(address: str) -> None:
    import ray

    # A submitted job has the cluster's environment. Any other driver's choice of servers has to reach the workers.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    shared = {name: os.environ[name] for name in _SHARED_WITH_WORKERS if name in os.environ and not submitted}
    try:
        ray.init(
            address,
            runtime_env={"env_vars": shared} if shared else None,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except ConnectionError as error:
        raise TcmError(f"the Ray cluster at {address} cannot be joined: {' '.join(str(error).split())}") from error


def _embed(home: str, least_cpus: int, options: dict[str, Any]) -> None:
    write_private_home(home)
    users_home = str(Path.home())
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    import ray

    os.environ["HOME"] = home
    try:
        ray.init(
            "local",
            num_cpus=max(cores(), least_cpus),
            object_store_memory=512 << 20,  # only small messages pass through Ray
            runtime_env={"env_vars": {"HOME": users_home}},  # workers need credentials and caches
            logging_level=logging.ERROR,
            log_to_driver=False,
            _system_config={"worker_maximum_startup_concurrency": 32},  # below it, Ray warns about Train's own actors
            include_dashboard=False,
            **options,
        )
    finally:
        os.environ["HOME"] = users_home


@contextlib.contextmanager
def decoding_pool(use_ray: bool = True) -> Iterator[Pool]:
    """The cluster's cores if there is a cluster, and this machine's if not."""
    if not (use_ray and existing_address()):
        with local_pool() as pool:
            yield pool
        return
    with connected():
        import ray

        def submit(function: Any, *arguments: Any) -> Any:
            return call.remote(function, *arguments).future()

        call = ray.remote(lambda function, *arguments: function(*arguments))
        # No more tasks than live cores, or an autoscaler would start GPU nodes to decode images.
        yield Pool(submit, max(int(ray.cluster_resources().get("CPU", 0)), 1), shares_disk=False)
