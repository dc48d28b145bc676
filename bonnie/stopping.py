"""Signals between threads. They are made for every turn, so they are lighter than `threading.Event`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bonnie.errors import TurnStopped


class Wakeup:
    """Wakes one waiter. A ring that nobody is waiting for is kept for the next."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def notify(self) -> None:
        with suppress(RuntimeError):  # rung already
            self._silent.release()

    def wait(self, seconds: float) -> bool:
        return self._silent.acquire(timeout=min(max(seconds, 0), threading.TIMEOUT_MAX))


class Stop:
    """A stop signal that can also wake a blocked call."""

    def __init__(self) -> None:
        self._is_set = False
        self._lock = threading.Lock()
        self._wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        with self._lock:
            self._is_set = True
            while self._wakers:
                self._wakers.pop()()

    def is_set(self) -> bool:
        return self._is_set

    def check(self) -> None:
        if self._is_set:
            raise TurnStopped

    def sleep(self, seconds: float) -> None:
        """Wait, or raise `TurnStopped` as soon as the stop comes."""
        wakeup = Wakeup()
        with self.waking(wakeup.notify):
            wakeup.wait(seconds)
        self.check()

    @contextmanager
    def waking(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake` if the stop comes during the block, and never after it.

        It runs on the stopping thread, so it must be quick and must not raise.
        """
        with self._lock:
            self.check()
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                if wake in self._wakers:
                    self._wakers.remove(wake)
