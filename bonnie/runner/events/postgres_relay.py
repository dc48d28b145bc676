"""Carries notifications and live events between replicas, with LISTEN and NOTIFY.

Nothing depends on it for correctness: what is lost costs a wait for the next poll. It sends after a
commit and not inside it, because PostgreSQL commits notifying transactions one at a time.
"""

import logging
import selectors
import socket
import threading
import time
from collections import deque
from contextlib import closing, suppress

from bonnie.errors import JournalUnavailable
from bonnie.runner.events.bus import EventBus, LiveEvent
from bonnie.runner.events.socket_relay import decode_into, encode
from bonnie.store.postgres import notifications
from bonnie.store.postgres.backend import PostgresBackend
from bonnie.threads import spawn

log = logging.getLogger("bonnie")

MAX_UNSENT = 10_000  # events; the oldest are dropped
BATCH_SECONDS = 0.01  # between two sends, so that a stream's deltas share one
RECONNECT_SECONDS = 1
PING_SECONDS = 10  # a connection that only listens would never notice that it is dead


def notify_once(backend: PostgresBackend, item: tuple[str, str] | LiveEvent) -> None:
    """For a process that keeps no connection, such as a script."""
    if not backend.pool.is_away:
        with suppress(JournalUnavailable):
            notifications.send(backend, encode(item))


class PostgresRelay:
    is_connected = True  # it connects again by itself

    def __init__(self, backend: PostgresBackend, bus: EventBus) -> None:
        self._backend, self._bus = backend, bus
        self._unsent: deque[bytes] = deque(maxlen=MAX_UNSENT)
        self._closed = threading.Event()
        self._waker, self._woken = socket.socketpair()
        self._waker.setblocking(False)
        self._is_awake = False
        self._thread = spawn("relay", self._run)

    def send(self, item: tuple[str, str] | LiveEvent) -> None:
        self._unsent.append(encode(item))
        if not self._is_awake:
            self._wake()

    def close(self) -> None:
        self._closed.set()
        self._wake()
        self._thread.join(1)

    def _wake(self) -> None:
        self._is_awake = True
        with suppress(OSError):
            self._waker.send(b".")

    def _run(self) -> None:
        with self._waker, self._woken:
            while not self._closed.is_set():
                try:
                    with closing(notifications.Listener(self._backend)) as listener:
                        if listener.listen(self._closed):
                            self._serve(listener)
                            return
                    if not self._closed.is_set():
                        log.info("LISTEN does not work here, as behind a pooler. Replicas poll instead.")
                        self._closed.wait()
                except JournalUnavailable:
                    self._closed.wait(RECONNECT_SECONDS)

    def _serve(self, listener: notifications.Listener) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            selector.register(listener, selectors.EVENT_READ)
            next_send = 0.0
            while True:
                is_last = self._closed.is_set()
                self._is_awake = False
                now = time.monotonic()
                if is_last or now >= next_send + (0 if self._unsent else PING_SECONDS):
                    listener.send(b"".join(self._unsent.popleft() for _ in range(len(self._unsent))))
                    next_send = time.monotonic() + BATCH_SECONDS
                for lines in listener.receive():
                    decode_into(self._bus, lines)
                if is_last:
                    return
                for key, _ in selector.select(BATCH_SECONDS if self._unsent else PING_SECONDS):
                    if key.fileobj is self._woken:
                        self._woken.recv(4096)
