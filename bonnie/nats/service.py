"""Keeps a channel connected for as long as this process leads the journal."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from functools import partial

from bonnie.errors import BonnieError, ConfigError
from bonnie.nats.connection import Connection, ConnectionSettings, Connector
from bonnie.nats.loop import BrokerUnavailable
from bonnie.protocols import Finding
from bonnie.redaction import describe, safe_traceback
from bonnie.runner.runtime import Runtime
from bonnie.threads import spawn

log = logging.getLogger("bonnie")

WATCH_SECONDS = 0.1
FIRST_RETRY_SECONDS = 0.1
LAST_RETRY_SECONDS = 2


class LogOnce:
    """Logs a lasting problem once, and again only after it has been over."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._logged: set[str] = set()

    def note(self, error: Exception) -> None:
        kind = str(error) if isinstance(error, ConfigError) else ""  # an outage has many wordings
        if kind not in self._logged:
            self._logged.add(kind)
            cause = str(error) if isinstance(error, BonnieError) else f"{describe(error)}."
            log.log(
                logging.ERROR if kind else logging.WARNING, "%s: %s Bonnie keeps trying.", self._what, cause
            )

    def over(self) -> None:
        self._logged.clear()


class Subscriber:
    """A `Service`. It enters `serve(line)` for each connection, and leaves it when that ends."""

    def __init__(
        self,
        name: str,
        runtime: Runtime,
        settings: ConnectionSettings,
        serve: Callable[[Connection], AbstractContextManager[object]],
        inbox_prefix: str = "_INBOX",
    ) -> None:
        if callable(settings.connection):
            settings = replace(
                settings, connection=partial(runtime.config.call_user_code, settings.connection)
            )
        self._name, self._runtime, self._serve = name, runtime, serve
        self._dialer = Connector(settings, inbox_prefix)

    awaits_turns = True  # so a stopping node hands over the lead before it waits for this service

    def is_stopped(self) -> bool:
        return self._stop.is_set()

    def start(self) -> None:
        self._stop = threading.Event()
        self._thread = spawn(self._name, self._run)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        trouble, pause = LogOnce(f"The {self._name} channel is down"), FIRST_RETRY_SECONDS
        while not self._stop.is_set():
            if self._runtime.stopping.is_set():
                self._stop.wait(WATCH_SECONDS)
                continue
            try:
                with closing(self._dialer.dial()) as line, self._serve(line):
                    log.info("The %s channel is connected through %s", self._name, self._dialer.place)
                    while line.is_up:
                        # Other services stop first, and may be slow to.
                        if self._stop.wait(WATCH_SECONDS) or self._runtime.stopping.is_set():
                            break
                        trouble.over()
                        pause = FIRST_RETRY_SECONDS
                    else:
                        trouble.note(
                            line.fault or BrokerUnavailable("The connection to the broker was lost.")
                        )
            except Exception as error:
                log.debug("The %s channel stopped on %s", self._name, safe_traceback(error))
                trouble.note(error)
            self._stop.wait(pause)
            pause = min(pause * 2, LAST_RETRY_SECONDS)

    def diagnose(self, inspect: Callable[[Connection], Iterable[Finding]]) -> Iterator[Finding]:
        """Connects, and neither takes a message nor creates anything."""
        try:
            with closing(self._dialer.dial()) as line:
                yield Finding(f"The NATS broker answers through {self._dialer.place}")
                yield from inspect(line)
        except ConfigError as error:
            fault, _, remedy = str(error).rpartition(". ")
            yield Finding(fault or remedy, remedy)
        except BrokerUnavailable as error:
            fault, _, remedy = str(error).partition(" Raise ")
            yield Finding(fault, f"Raise {remedy}" if remedy else "Start the broker, or correct NATS_URL.")


def inspect_subscriptions(line: Connection, *subjects: str) -> Finding:
    """No subject has a queue group, so a running agent loses nothing to this."""

    async def ignore(message: object) -> None:
        pass

    for subject in subjects:
        line.call(line.subscribe(subject, ignore))
    return Finding(f"The broker lets this agent listen on {' and '.join(subjects)}")
