"""What a running job tells whoever started it, and how it is asked to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tcm_ray.config.sections import StageConfig
from tcm_ray.errors import StoppedError
from tcm_ray.io.console import Bar, say


@dataclass(frozen=True)
class Note:
    """A message for the user."""

    text: str


@dataclass(frozen=True)
class Progress:
    """How far a piece of work has come."""

    title: str
    done: int
    total: int
    unit: str = "images"
    note: str = ""


@dataclass(frozen=True)
class Logged:
    """A finished row of metrics.jsonl, with the pictures made at its step."""

    config: StageConfig
    row: dict[str, Any]
    pictures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finished:
    """A stage has run to its end."""

    config: StageConfig


Event = Note | Progress | Logged | Finished


@dataclass(frozen=True)
class Events:
    """A job's link to its caller. Every worker emits the same events, but only the leader's are passed on."""

    emit: Callable[[Event], None] = lambda event: None
    stop_requested: Callable[[], bool] = lambda: False

    def progress(self, title: str, done: int, total: int) -> None:
        """For scoring, which has nothing to save."""
        self.emit(Progress(title, done, total))
        if self.stop_requested():
            raise StoppedError("stopped while scoring; the same command resumes")


class Display:
    """Shows notes and progress."""

    def __init__(self) -> None:
        self._bars: dict[str, Bar] = {}
        self._done = 0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Note):
            say(event.text)
        elif isinstance(event, Progress):
            if event.title not in self._bars or event.done < self._done:
                self.close()
                self._bars[event.title] = Bar(event.title, event.total, event.unit, event.done)
            self._done = event.done
            self._bars[event.title].update(event.done, event.note)
        if isinstance(event, Finished) or (isinstance(event, Progress) and event.done >= event.total):
            self.close()

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that the job can save. A second Ctrl-C ends it at once."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield asked
        return

    def handle(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        say("stopping after a checkpoint; press Ctrl-C again to stop at once")
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
