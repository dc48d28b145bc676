"""Background threads, the signals between them, and the pauses between tries."""

import logging
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime

from bonnie.errors import TurnStopped
from bonnie.redaction import safe_traceback

log = logging.getLogger("bonnie")

IDLE_SECONDS = 10
START_PAUSES = (0.01, 0.05, 0.15)  # between tries to start a thread
SHORTAGE_SECONDS = 5  # how long a refusal is reported

_refused_at = float("-inf")
_random = random.SystemRandom()  # leaves the host application's random sequence alone
_collected: ContextVar[list["Thread"] | None] = ContextVar("collected", default=None)


class NoThread(RuntimeError):
    """The system refuses to start a thread. The caller keeps the work, and tries again later."""


class Thread(threading.Thread):
    failure = ""  # the type of the exception that ended it, if one did

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            self.failure = type(error).__name__
            log.error("The thread %s died of %s", self.name, safe_traceback(error))


@contextmanager
def collecting_threads(threads: list[Thread]) -> Iterator[None]:
    """Add to the list each thread that the block spawns, so that the caller can watch them."""
    token = _collected.set(threads)
    try:
        yield
    finally:
        _collected.reset(token)


def spawn(name: str, work: Callable[[], object]) -> Thread:
    global _refused_at
    for pause in (0, *START_PAUSES):
        if pause:
            time.sleep(pause)
        thread = Thread(target=work, name=f"bonnie-{name}", daemon=True)
        with suppress(RuntimeError):
            thread.start()
            if (threads := _collected.get()) is not None:
                threads.append(thread)
            return thread
    if not is_short_of_threads():
        log.error("The system refuses to start a thread (%s). Work waits until it does.", name)
    _refused_at = time.monotonic()
    raise NoThread("The system refuses to start a thread. Check the limits on processes and memory.")


def is_short_of_threads() -> bool:
    return time.monotonic() - _refused_at < SHORTAGE_SECONDS


@contextmanager
def ending_forks() -> Iterator[None]:
    """Around the user's code. A child that it forks ends with the block, and never returns into Bonnie."""
    parent, status = os.getpid(), 1
    try:
        yield
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    finally:
        if os.getpid() != parent:
            with suppress(Exception):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status & 0xFF)


class Workers:
    """Runs each job at once, on an idle thread or a new one; the caller bounds how many.

    Unlike a `ThreadPoolExecutor`'s, these threads end when idle and never hold up the process's exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._idle: deque[tuple[threading.Lock, list[Callable[[], object]]]] = deque()

    def run(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._idle:
                wakeup, jobs = self._idle.pop()
                jobs.append(job)
                wakeup.release()
                return
        jobs = [job]
        spawn(self._name, lambda: self._serve(jobs))

    def _serve(self, jobs: list[Callable[[], object]]) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        while True:
            try:
                jobs.pop()()
            except Exception as error:
                log.error("A %s job raised %s", self._name, safe_traceback(error))
            with self._lock:
                self._idle.append((wakeup, jobs))
            if not wakeup.acquire(timeout=IDLE_SECONDS):
                with self._lock:
                    if not jobs:
                        self._idle.remove((wakeup, jobs))
                        return
                wakeup.acquire()


class Wakeup:
    """Wakes one waiter. A notification that nobody is waiting for is kept for the next wait."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def notify(self) -> None:
        with suppress(RuntimeError):  # one is pending already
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


class PeriodicJobs:
    """Jobs that one thread runs at their intervals, each for the first time at the next `run_pending`."""

    def __init__(self) -> None:
        from schedule import Scheduler

        self._scheduler = Scheduler()

    def every(self, seconds: float, job: Callable[[], None]) -> None:
        self._scheduler.every(seconds).seconds.do(job).next_run = datetime.now()  # type: ignore[arg-type]

    def run_pending(self) -> None:
        now = datetime.now()
        for job in self._scheduler.jobs:
            if job.last_run and job.last_run > now:  # `schedule` keeps local time, which can be set back
                job.next_run = now
        self._scheduler.run_pending()


def backoff(failures: int, *, first: float, limit: float) -> float:
    """The pause before another try: `first` after the first failure (number 0), doubling up to `limit`."""
    return float(min(first * 2 ** min(failures, 32), limit))


def jittered(seconds: float) -> float:
    """Up to a quarter less, so that those who failed together do not try again together."""
    return seconds * _random.uniform(0.75, 1)
