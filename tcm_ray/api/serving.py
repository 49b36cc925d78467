"""`tcm_ray.serve`."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Le

from tcm_ray.api.calling import checked, kept_environment
from tcm_ray.config.sections import Count, SamplingPrecision
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.models import model_folder

Port = Annotated[int, Ge(1), Le(65535)]
_SHORTEST_TOKEN = 16


@dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """The keyword arguments of `serve`, which are the command's flags."""

    host: str = "127.0.0.1"
    """Any address but loopback needs a bearer token in TCM_TOKEN."""
    port: Port = 8000
    min_replicas: Count = 1
    max_replicas: Count | None = None
    """By default one for each GPU, or for every four CPUs."""
    precision: SamplingPrecision = "float32"
    """The others are faster on hardware that has them, and may move a pixel by a few grey levels."""
    watch_seconds: Annotated[float, Ge(0)] = 5
    """How often to look for a new model; 0 never does."""
    metrics_port: Port | None = None
    """The port of Prometheus metrics, where this command starts its own cluster. They need RAY_AUTH_TOKEN."""


def _check(options: ServeSettings) -> None:
    from tcm_ray.cluster.connection import existing_address
    from tcm_ray.serving.gate import is_loopback

    if os.environ.get("RAY_AUTH_MODE", "token").strip().lower() in ("disabled", ""):
        raise TcmError(
            "RAY_AUTH_MODE turns Ray's token off, which would leave each replica's own port open to anyone; "
            "set RAY_AUTH_MODE=token"
        )
    if not is_loopback(options.host) and len(os.environ.get("TCM_TOKEN", "").strip()) < _SHORTEST_TOKEN:
        raise TcmError(
            f"serving on {options.host} needs a bearer token of {_SHORTEST_TOKEN} or more characters in TCM_TOKEN"
        )
    if (options.max_replicas or options.min_replicas) < options.min_replicas:
        raise TcmError(f"max_replicas {options.max_replicas} is below min_replicas {options.min_replicas}")
    if options.metrics_port and not os.environ.get("RAY_AUTH_TOKEN"):
        raise TcmError("Ray guards its metrics with its own token; set RAY_AUTH_TOKEN, and give it to Prometheus too")
    if not existing_address():  # a cluster's proxy may hold the port already
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        try:
            socket.create_server((options.host, options.port), family=family).close()
        except OSError as error:
            raise TcmError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from error


@contextlib.contextmanager
def serve(model: storage.Location, **settings: Any) -> Iterator[str]:
    """Serves a generator over HTTP with Ray Serve for the length of a `with` block, which gets its address."""
    from tcm_ray.cluster.connection import connected

    options = checked(ServeSettings, settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(kept_environment())
        _check(options)
        model_folder.load(storage.absolute(model))
        replicas = options.max_replicas or options.min_replicas
        stack.enter_context(connected(replicas, _metrics_export_port=options.metrics_port))
        from tcm_ray.cluster import serving

        stack.callback(serving.stop)
        arguments = {name: value for name, value in vars(options).items() if name in serving.Arguments.model_fields}
        serving.start(arguments | {"model": storage.absolute(model)}, options.host, options.port)
        host = f"[{options.host}]" if ":" in options.host else options.host
        yield f"http://{host}:{options.port}"
