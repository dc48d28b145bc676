"""Holds the journal's lock, and with it starts and stops the runner and the services."""

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

from filelock import FileLock

from bonnie.errors import JournalUnavailable
from bonnie.operations import disk
from bonnie.protocols import Service
from bonnie.redaction import safe_traceback
from bonnie.runner.events.socket_relay import Relay, notify_once
from bonnie.runner.executor import Executor
from bonnie.runner.runtime import Runtime
from bonnie.store.locks import OpenFile
from bonnie.threads import NoThread, spawn

log = logging.getLogger("bonnie")

LOCK_SECONDS = 0.1  # between tries for the lock
POLL_SECONDS = 0.5  # between the owner's looks at the journal


class Node:
    """One thread that waits for the lock, and owns the journal from then until it is stopped."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.reset()

    def reset(self) -> None:
        """Also for a forked child, which inherits none of the threads."""
        self._mutex = threading.RLock()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._quit = False
        self._runtime.pool = None
        self._relay: Relay | None = None
        self._inline_runs: Counter[str] = Counter()
        self.is_started = False
        self._runtime.stopping.clear()
        self._runtime.bus.reset()
        self._runtime.bus.relay = partial(notify_once, self._runtime.journal.folder)

    @property
    def is_leader(self) -> bool:
        return self._runtime.pool is not None

    def start(self) -> None:
        self._runtime.journal.open()
        with self._mutex:
            self.is_started = True
            self._runtime.stopping.clear()
            self._ensure_thread()

    def begin_stop(self) -> None:
        """End the streams and start nothing more. The lock goes when the running tools have ended."""
        with self._mutex:
            self._runtime.stopping.set()
            self._quit = True
            if pool := self._runtime.pool:
                pool.interrupt()
        self._wake.set()
        self._runtime.bus.wake_all()

    def stop(self, seconds: float | None = None) -> bool:
        """Returns whether everything ended in time. If not, the lock is kept until it does."""
        self.begin_stop()
        if thread := self._thread:
            thread.join(seconds)
        return thread is None or not thread.is_alive()

    def allow_inline_runs(self) -> None:
        """After a stop that does not end the process."""
        self.is_started = False
        self._runtime.stopping.clear()

    @contextmanager
    def run_inline(self, run_id: str) -> Iterator[None]:
        """While no owner is alive, own the journal for this run and its children alone."""
        if self.is_started:
            yield
            return
        with self._mutex:
            self._inline_runs[run_id] += 1
            self._ensure_thread()
        try:
            yield
        finally:
            with self._mutex:
                self._inline_runs -= Counter([run_id])
                ending = None if self._inline_runs or self.is_started else self._thread
                if ending:
                    self._quit = True
            if ending:
                self._wake.set()
                while ending.is_alive() and self._quit:  # another caller may take it up again
                    ending.join(0.01)

    def _ensure_thread(self) -> None:
        self._quit = False
        if self._thread is None:
            self._thread = spawn("owner", self._run)
        self._wake.set()

    def _run(self) -> None:
        while True:
            with self._mutex:
                if self._quit:
                    self._use_relay(None)
                    self._thread = None
                    return
            try:
                with self._lock():
                    self._own_while_locked()
            except (OSError, JournalUnavailable):
                self._follow()
            if not self._quit:
                self._sleep(LOCK_SECONDS)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Raises `OSError` if another process has it."""
        journal = self._runtime.journal
        journal.check_files()
        # The folder is locked too, so that deleting the lock file lets no second owner in.
        with closing(OpenFile(journal.folder, os.O_RDONLY)) as folder:
            if not folder.try_lock():
                raise BlockingIOError
            with FileLock(journal.folder / "owner.lock", thread_local=False, mode=0o600, blocking=False):
                yield

    def _own_while_locked(self) -> None:
        try:
            self._own()
        except JournalUnavailable:
            pass
        except Exception as error:
            log.error("The journal's owner stopped on %s", safe_traceback(error))
        finally:
            self._use_relay(None)

    def _sleep(self, seconds: float) -> None:
        self._wake.wait(seconds)
        self._wake.clear()

    def _follow(self) -> None:
        if self._relay is None or not self._relay.is_connected:
            self._use_relay(False)

    def _use_relay(self, listening: bool | None) -> None:
        folder, bus = self._runtime.journal.folder, self._runtime.bus
        bus.relay = None if listening else partial(notify_once, folder)
        if self._relay is not None:
            self._relay.close()
        self._relay = None
        if listening is not None:
            with suppress(OSError, NoThread):  # without it, the polls do its work
                self._relay = Relay(folder, bus, listening=listening)
                bus.relay = self._relay.send

    def _own(self) -> None:
        runtime = self._runtime
        self._use_relay(True)
        pool = Executor(runtime.journal, runtime.bus, runtime.config)
        pool.only = frozenset()
        pool.start()
        self._runtime.pool = pool
        services: list[Service] = []
        unstarted: list[Service] = []
        try:
            while not self._quit and not pool.is_stopping:
                with self._mutex:
                    was_whole = pool.only is None
                    pool.only = None if self.is_started else frozenset(self._inline_runs)
                if pool.only is None and not was_whole:
                    log.info("This process owns the journal in %s", runtime.journal.folder)
                    disk.warn(runtime.journal.folder)
                    unstarted = list(runtime.services.values())
                while unstarted and _start(unstarted[0]):
                    services.append(unstarted.pop(0))
                pool.enforce_deadlines()
                _logged(pool.poll)
                self._sleep(POLL_SECONDS)
        finally:
            pool.interrupt()
            for service in reversed(services):
                _logged(service.stop)
            _logged(pool.join)
            for tool_set in runtime.config.tool_sets.values():
                if close := getattr(tool_set, "close", None):
                    _logged(close)
            runtime.config.tool_sets.clear()
            self._runtime.pool = None


def _start(service: Service) -> bool:
    """False if it must be tried again."""
    try:
        service.start()
    except NoThread:
        with suppress(Exception):  # undo the part that did start
            service.stop()
        return False
    except Exception as error:
        log.error("%s could not start: %s", type(service).__name__, safe_traceback(error))
    return True


def _logged(action: Callable[[], object]) -> None:
    """One part's failure must not end the ownership."""
    try:
        action()
    except JournalUnavailable as error:
        log.debug("%s", error)
    except Exception as error:
        log.error("%s raised %s", getattr(action, "__qualname__", action), safe_traceback(error))
