"""Threads for background work."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bonnie.redaction import safe_traceback

log = logging.getLogger("bonnie")

IDLE_SECONDS = 10
START_PAUSES = (0.01, 0.05, 0.15)  # between tries to start a thread
SHORTAGE_SECONDS = 5  # how long a refusal is reported

_refused_at = float("-inf")


class NoThread(RuntimeError):
    """The system refuses to start a thread. The caller keeps the work, and tries again later."""


def spawn(name: str, work: Callable[[], object]) -> threading.Thread:
    global _refused_at
    for pause in (0, *START_PAUSES):
        if pause:
            time.sleep(pause)
        thread = threading.Thread(target=work, name=f"bonnie-{name}", daemon=True)
        with suppress(RuntimeError):
            thread.start()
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
