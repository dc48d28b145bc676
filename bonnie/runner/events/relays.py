"""Picks the relay that suits the journal: a local socket for SQLite, LISTEN and NOTIFY for PostgreSQL."""

from typing import Protocol

from bonnie.journal import Journal
from bonnie.runner.events import socket_relay
from bonnie.runner.events.bus import EventBus, LiveEvent
from bonnie.store.sqlite import SqliteBackend


class Relay(Protocol):
    @property
    def is_connected(self) -> bool: ...

    def send(self, item: tuple[str, str] | LiveEvent) -> None: ...

    def close(self) -> None: ...


def connect(journal: Journal, bus: EventBus, *, as_leader: bool) -> Relay:
    if isinstance(journal.backend, SqliteBackend):
        return socket_relay.SocketRelay(journal.backend.folder, bus, listening=as_leader)
    from bonnie.runner.events import postgres_relay

    return postgres_relay.PostgresRelay(journal.backend, bus)


def notify_once(journal: Journal, item: tuple[str, str] | LiveEvent) -> None:
    if isinstance(journal.backend, SqliteBackend):
        return socket_relay.notify_once(journal.backend.folder, item)
    from bonnie.runner.events import postgres_relay

    return postgres_relay.notify_once(journal.backend, item)


def leader_answers(journal: Journal) -> bool:
    """Whether any process leads. Call it outside a read, since it may need a connection."""
    if isinstance(journal.backend, SqliteBackend):
        return socket_relay.leader_answers(journal.backend.folder)
    return journal.backend.has_leader()
