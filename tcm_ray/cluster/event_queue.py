"""Carries events from a job's leader to its driver, and the wish to stop the other way.

Ray Train's own `report()` is a barrier that waits for a poll, which is too slow for a progress bar.
"""

import threading
import time
from typing import Any

import ray

from tcm_ray.errors import TcmError
from tcm_ray.training.events import Event, Logged, Note, Progress

POLL_SECONDS = 0.5
_SAME_FAILURES = 3


@ray.remote(num_cpus=0)
class EventQueue:
    """The actor between a job's leader and its driver."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.posted = self.handled = self.attempts = 0
        self.stop = False
        self.ending: list[Any] = []  # the job's result or its error, once there is one
        self.failures: list[str] = []
        self.reached: set[tuple[str, int]] = set()

    def begin(self, is_leader: bool) -> bool:
        """Whether there is anything left to do."""
        if is_leader and not self.ending:
            self.attempts += 1
            if self.attempts > 1:
                self.post([Note("the workers were restarted")])
        return not self.ending

    def post(self, events: list[Event]) -> tuple[bool, bool]:
        """Whether to stop, and whether the driver has dealt with every event."""
        self.events += events
        self.posted += len(events)
        reached = {(event.config.stage, event.row["step"]) for event in events if isinstance(event, Logged)}
        if reached - self.reached:  # new ground, so earlier failures were passing ones
            self.failures = []
        self.reached |= reached
        return self.stop, self.handled == self.posted

    def end(self, outcome: Any) -> None:
        self.ending = self.ending or [outcome]

    def crashed(self, description: str) -> None:
        """A fault that comes back unchanged will not be cured by another restart."""
        self.failures.append(description)
        if self.failures[-_SAME_FAILURES:] == [description] * _SAME_FAILURES:
            self.end(TcmError(f"a worker failed {_SAME_FAILURES} times in the same way: {description}"))

    def collect(self, handled: int, stop: bool) -> tuple[list[Event], list[Any], int]:
        self.handled = handled
        self.stop = stop
        events = self.events
        self.events = []
        return events, self.ending, self.attempts


class Sender:
    """The leader's end. It posts from a thread, so that the step never waits for Ray."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._events = list[Event]()
        self._queueing = threading.Lock()
        self._posting = threading.Lock()
        self._closed = threading.Event()
        self.stop = False
        threading.Thread(target=self._keep_posting, daemon=True).start()

    def emit(self, event: Event) -> None:
        with self._queueing:
            if isinstance(event, Progress) and self._events and getattr(self._events[-1], "title", None) == event.title:
                self._events.pop()
            self._events.append(event)

    def _post(self) -> bool:
        with self._posting:
            with self._queueing:
                events = self._events
                self._events = []
            self.stop, handled = ray.get(self._queue.post.remote(events))
        return handled

    def _keep_posting(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self._post()

    def await_driver(self) -> None:
        while not self._post():
            time.sleep(POLL_SECONDS / 4)

    def close(self) -> None:
        self._closed.set()
        self._post()
