"""Work that training does not wait for."""

import threading
from collections.abc import Callable


class Background:
    """One job at a time. Its thread does not keep a failed process alive, and its error surfaces in `wait`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, job: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                job()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=guarded, daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error = self._error
        self._error = None
        if error is not None:
            raise error
