"""Messages of any length over NOTIFY, on a channel that only those who can read the journal can name."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from bonnie.store.postgres.backend import PostgresBackend
from bonnie.store.postgres.connections import Connection, unavailable

PIECE_BYTES = 7900  # NOTIFY refuses 8,000
MAX_PIECES = 1000  # of one message
PROBE_SECONDS = 2


def send(backend: PostgresBackend, message: bytes) -> None:
    backend.pool.run(*_statement(backend, "-", message))


def _statement(backend: PostgresBackend, sender: str, message: bytes) -> tuple[str, list[str]]:
    """The pieces of one statement arrive together and in order. The message must be ASCII."""
    starts = range(0, len(message), PIECE_BYTES) if len(message) <= PIECE_BYTES * MAX_PIECES else ()
    pieces = [
        f"{sender} {len(starts) - 1 - index} {message[start : start + PIECE_BYTES].decode()}"
        for index, start in enumerate(starts)
    ]
    calls = ", ".join(["pg_notify(?, ?)"] * len(pieces))
    return f"SELECT {calls}", [value for piece in pieces for value in (_channel(backend), piece)]


def _channel(backend: PostgresBackend) -> str:
    return f"bonnie_{backend.id}"


class Listener:
    """A connection of its own, which hears every message but those that it sends."""

    def __init__(self, backend: PostgresBackend) -> None:
        self._backend = backend
        self._name = os.urandom(6).hex()
        self._pieces: list[str] = []
        with _translated():
            self._connection = Connection.to(backend.url)

    def listen(self, closed: threading.Event) -> bool:
        """False behind a pooler in transaction mode, where LISTEN succeeds and nothing arrives.

        That is tried on a channel of no use, since the pooler lends the listening session to other clients.
        """
        probe, deadline = f"probe_{self._name}", time.monotonic() + PROBE_SECONDS
        with _translated():
            self._connection.run(f"LISTEN {probe}")
            self._backend.pool.run(f"NOTIFY {probe}")
            while not list(self._connection.notifies(timeout=0.1, stop_after=1)):
                if closed.is_set() or time.monotonic() > deadline:
                    return False
            self._connection.run(f"UNLISTEN {probe}; LISTEN {_channel(self._backend)}")
        return True

    def send(self, message: bytes) -> None:
        """An empty one only tests the connection."""
        with _translated():
            self._connection.run(*_statement(self._backend, self._name, message))

    def receive(self) -> Iterator[bytes]:
        """The messages that have arrived. It does not wait."""
        with _translated():
            arrived = list(self._connection.notifies(timeout=0))
        for each in arrived:
            sender, _, rest = each.payload.partition(" ")
            remaining, _, piece = rest.partition(" ")
            if sender != self._name:
                self._pieces.append(piece)
                if remaining == "0":
                    message, self._pieces = "".join(self._pieces), []
                    yield message.encode()

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise unavailable(error) from None
