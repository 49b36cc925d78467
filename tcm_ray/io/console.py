"""Messages and progress bars. Messages go through `logging`; both reach standard error only inside `shown`."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

_LOG_INTERVAL_SECONDS = 15
# C0 and C1 controls but the line break, and those that reorder text.
_CONTROLS = re.compile("[\\x00-\\x09\\x0b-\\x1f\\x7f-\\x9f\\u202a-\\u202e\\u2066-\\u2069\\ud800-\\udfff]")

_log = logging.getLogger("tcm_ray")


def printable(text: str) -> str:
    """Spells control characters out, so that a file's name cannot drive the terminal."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(message: str) -> None:
    """Logs what is going on."""
    _log.info("%s", printable(message))


def warn(message: str) -> None:
    """Logs something that went wrong but does not end the work."""
    _log.warning("%s", printable(message))


def show(result: str) -> None:
    """Prints a command's result, on standard output."""
    print(printable(result))


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # In one write, since processes share the stream.
        print(f"{record.getMessage()}\n", end="", file=sys.stderr, flush=True)


_terminal = _StandardError()


@contextmanager
def shown(wanted: bool = True) -> Iterator[None]:
    """Shows messages and progress bars on standard error, so that standard output stays parseable."""
    if not wanted or _terminal in _log.handlers:
        yield
        return
    level = _log.level
    propagate = _log.propagate
    _log.addHandler(_terminal)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    try:
        yield
    finally:
        _log.removeHandler(_terminal)
        _log.setLevel(level)
        _log.propagate = propagate


def is_live() -> bool:
    """Whether progress bars are wanted, and there is a terminal for them."""
    return _terminal in _log.handlers and sys.stderr.isatty()


def duration(seconds: float) -> str:
    """Seconds as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


class Bar:
    """A progress bar with rate and time left; in a log, an occasional line instead."""

    def __init__(self, title: str, total: int | None, unit: str, done: int = 0) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._title = title
        self._total = total
        self._unit = unit
        self._first = self._done = done
        self._started = self._logged = time.monotonic()
        self._live = is_live()
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task(title, total=total, completed=done, status="")
        if self._live:
            self._progress.start()

    def advance(self, count: int) -> None:
        self.update(self._done + count)

    def update(self, done: int, note: str = "") -> None:
        self._done = done
        now = time.monotonic()
        rate = (done - self._first) / max(now - self._started, 1e-9)
        status = f"{done:,}" + (f"/{self._total:,}" if self._total else "") + f"  {rate:,.4g} {self._unit}/s"
        if self._total and rate > 0:
            status += f"  {duration((self._total - done) / rate)} left"
        status = f"{status}  {note}".rstrip()
        if self._live:
            self._progress.update(self._task, completed=done, status=status)
        elif now - self._logged >= _LOG_INTERVAL_SECONDS:
            self._logged = now
            say(f"{self._title}  {status}")

    def close(self) -> None:
        if self._live:
            self._progress.stop()


@contextmanager
def progress(title: str, total: int | None, unit: str = "images") -> Iterator[Bar]:
    """A progress bar for the block."""
    bar = Bar(title, total, unit)
    try:
        yield bar
    finally:
        bar.close()
