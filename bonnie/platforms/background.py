"""Background work of a channel that is not worth saving: courtesies, and loops that only the leader runs."""

import logging
import threading
from collections.abc import Callable

from bonnie.errors import BonnieError, TurnStopped
from bonnie.platforms.errors import PlatformError, TryLater
from bonnie.redaction import safe_traceback
from bonnie.threads import NoThread, Stop, Workers, backoff, spawn

log = logging.getLogger("bonnie")

MAX_AT_ONCE = 8
MAX_PAUSE = 60
STOP_SECONDS = 0.5  # a loop that is blocked in a call finds the stop set when the call returns


class BestEffortTasks:
    def __init__(self, channel: str) -> None:
        self._channel = channel
        self._workers = Workers(f"{channel}-errand")
        self._places = threading.Semaphore(MAX_AT_ONCE)

    def offer(self, errand: Callable[[], object]) -> bool:
        """Run it in the background, unless too many are running. Its failure is only logged."""
        if not self._places.acquire(blocking=False):
            return False

        def run() -> None:
            try:
                errand()
            except PlatformError as error:
                log.debug("A courtesy on %s failed: %s", self._channel, error)
            finally:
                self._places.release()

        try:
            self._workers.run(run)
        except NoThread:
            self._places.release()
            return False
        return True


class RetryingLoop:
    """A service that calls `step` again and again, and backs off while it fails.

    `report` is told the first failure of a series, for the trace.
    """

    def __init__(self, name: str, step: Callable[[Stop], object], report: Callable[[str], object]) -> None:
        self._name, self._step, self._report = name, step, report

    def start(self) -> None:
        stop = self._stop = Stop()
        self._thread = spawn(self._name, lambda: self._run(stop))

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(STOP_SECONDS)

    def _run(self, stop: Stop) -> None:
        failures, pause = 0, 0.0
        try:
            while True:
                stop.sleep(pause)
                try:
                    self._step(stop)
                    failures, pause = 0, 0
                except Exception as error:
                    stop.check()
                    if not failures:
                        self._tell(error)
                    asked = min(error.seconds, 3600) if isinstance(error, TryLater) else 0
                    pause = max(asked, backoff(failures, first=0.5, limit=MAX_PAUSE))
                    failures += 1
        except TurnStopped:
            return

    def _tell(self, error: Exception) -> None:
        log.warning(
            "%s failed, and will be tried again: %s",
            self._name,
            error if isinstance(error, BonnieError) else safe_traceback(error),
        )
        if isinstance(error, PlatformError):
            try:
                self._report(f"{self._name} failed: {error}")
            except BonnieError:
                return
