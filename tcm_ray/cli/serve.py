"""`tcm serve`."""

import signal
import threading
from dataclasses import dataclass
from typing import Annotated

import tyro

from tcm_ray.api.serving import ServeSettings, serve
from tcm_ray.cli.parsing import keywords, parse
from tcm_ray.io.console import say


@dataclass(frozen=True)
class ServeOptions(ServeSettings):
    """Serves a generator over HTTP with Ray Serve, until it is stopped."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A generator folder. A new model written there replaces the old."""


def main(command: str, arguments: list[str]) -> None:
    options = parse(ServeOptions, command, arguments)
    with serve(options.model, **keywords(options, ServeSettings)) as address:
        ended = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *received: ended.set())
        say(f"serving {options.model} at {address}/ (Ctrl-C ends it)")
        ended.wait()
