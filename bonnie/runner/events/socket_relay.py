"""Carries notifications and live events between the processes on one journal, over a local socket.

Nothing depends on it for correctness: a line that is lost costs a wait for the next poll.
"""

import json
import logging
import os
import selectors
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bonnie.runner.events.bus import EventBus, LiveEvent
from bonnie.threads import spawn

log = logging.getLogger("bonnie")

NAME = "owner.sock"
BACKLOG_BYTES = 8 * 1024 * 1024  # a peer further behind than this is cut off, and connects again


def _at_path(folder: Path, use: Callable[[str], None]) -> None:
    """A socket's path ends near 100 bytes, so a longer one is reached through the open folder."""
    if len(os.fsencode(folder / NAME)) < 100:
        return use(str(folder / NAME))
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return use(f"/proc/self/fd/{descriptor}/{NAME}")
    finally:
        os.close(descriptor)


def encode(item: tuple[str, str] | LiveEvent) -> bytes:
    return json.dumps(item, default=str).encode() + b"\n"


def decode_into(bus: EventBus, lines: bytes) -> None:
    for line in lines.splitlines():
        try:
            item = json.loads(line)
            if len(item) == 2:
                bus.notify(item[0], item[1], relay=False)
            else:
                bus.publish(LiveEvent(*item), relay=False)
        except Exception as error:  # from another version, during an upgrade
            log.debug("A relayed line was dropped: %s", type(error).__name__)


def notify_once(folder: Path, item: tuple[str, str] | LiveEvent) -> None:
    """For a process that keeps no connection, such as a script."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(0.2)
        _at_path(folder, connection.connect)
        connection.sendall(encode(item))


def leader_answers(folder: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        _at_path(folder, connection.connect)
        return True
    return False


class SocketRelay:
    """The leader's end listens and passes every line on; the others each hold one connection to it."""

    def __init__(self, folder: Path, bus: EventBus, *, listening: bool) -> None:
        self._bus = bus
        self._lock = threading.Lock()
        self._unsent: dict[socket.socket, bytearray] = {}
        self._listener: socket.socket | None = None
        self._closed = False
        own = socket.socket(socket.AF_UNIX)
        try:
            own.setblocking(False)
            if listening:
                (folder / NAME).unlink(missing_ok=True)
                _at_path(folder, own.bind)
                own.listen(128)
            else:
                _at_path(folder, own.connect)
        except OSError:
            own.close()
            raise
        self._selector = selectors.DefaultSelector()
        self._waker, self._woken = socket.socketpair()
        self._selector.register(self._woken, selectors.EVENT_READ)
        if listening:
            self._listener = own
            self._selector.register(own, selectors.EVENT_READ)
        else:
            self._add(own)
        self._thread = spawn("relay", self._serve)

    @property
    def is_connected(self) -> bool:
        return self._listener is not None or bool(self._unsent)

    def send(self, item: tuple[str, str] | LiveEvent) -> None:
        if self._unsent:
            self._broadcast(encode(item), None)

    def close(self) -> None:
        self._closed = True
        self._waker.send(b".")
        self._thread.join()
        with self._lock:
            self._unsent.clear()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
        self._waker.close()

    def _add(self, peer: socket.socket) -> None:
        peer.setblocking(False)
        self._selector.register(peer, selectors.EVENT_READ, bytearray())
        with self._lock:
            self._unsent[peer] = bytearray()

    def _broadcast(self, lines: bytes, source: socket.socket | None) -> None:
        with self._lock:
            for peer, unsent in self._unsent.items():
                if peer is not source:
                    was_behind = bool(unsent)
                    unsent += lines
                    if not was_behind and not self._flush(peer, unsent):
                        self._waker.send(b".")

    def _flush(self, peer: socket.socket, unsent: bytearray) -> bool:
        try:
            del unsent[: peer.send(unsent)]
        except BlockingIOError:
            pass
        except OSError:
            unsent.clear()  # its reader finds it closed
        if len(unsent) > BACKLOG_BYTES:
            unsent.clear()
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        return not unsent

    def _serve(self) -> None:
        is_behind = False
        while not self._closed:
            for key, _ in self._selector.select(0.01 if is_behind else None):
                if key.fileobj is self._woken:
                    self._woken.recv(4096)
                elif self._listener is not None and key.fileobj is self._listener:
                    with suppress(OSError):
                        self._add(self._listener.accept()[0])
                else:
                    self._receive(key.fileobj, key.data)  # type: ignore[arg-type]
            with self._lock:
                is_behind = False in [self._flush(*each) for each in self._unsent.items() if each[1]]

    def _receive(self, peer: socket.socket, unread: bytearray) -> None:
        data = b""
        with suppress(OSError):
            data = peer.recv(262144)
        if not data:
            with self._lock:
                del self._unsent[peer]
            self._selector.unregister(peer)
            peer.close()
            return
        unread += data
        lines = bytes(unread[: unread.rfind(b"\n") + 1])
        del unread[: len(lines)]
        self._broadcast(lines, peer)
        decode_into(self._bus, lines)
