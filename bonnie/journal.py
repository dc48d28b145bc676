"""`Journal`: the one database that holds an agent's state, whichever backend stores it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from bonnie.store.backend import VERSION as VERSION
from bonnie.store.backend import Member as Member
from bonnie.store.sqlite import SqliteBackend
from bonnie.store.transaction import ReadTransaction, Transaction


class Journal:
    """Nothing is opened before the first use. While it cannot be used, `JournalUnavailable` is raised."""

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self.backend = SqliteBackend(folder, create=create)
        self.folder = folder
        self.name = self.backend.name  # says where it is, and holds no secret
        self.is_shared = self.backend.is_shared  # whether every member claims runs, and not only the leader
        self.on_commit: Callable[[str, str], None] = lambda topic, value: None

    def open(self) -> None:
        """Create or migrate the tables. Raises `ConfigError` if the journal cannot be used."""
        self.backend.open()

    def close(self) -> None:
        """Close the connections that are not in use. The next use opens new ones."""
        self.backend.close()

    def check_health(self) -> None:
        """Raises `JournalUnavailable` with the cause, if no input could be saved. It waits for no writer."""
        self.backend.check_health()

    def join(self) -> Member:
        return self.backend.join()

    def live_members(self, db: ReadTransaction) -> set[str]:
        return self.backend.live_members(db)

    def read(self) -> AbstractContextManager[ReadTransaction]:
        """A snapshot. Keep it short and never nest two: there are only a few connections."""
        return self.backend.read()

    @contextmanager
    def transaction(self, *, urgent: bool = False, run_id: str = "") -> Iterator[Transaction]:
        """Leaves the block only when its changes are on disk.

        An `urgent` one, such as a webhook's acknowledgement waits for, passes this process's other writers.
        """
        with self.backend.transaction(urgent=urgent, run_id=run_id) as tx:
            yield tx
        for topic, value in tx.notifications:
            self.on_commit(topic, value)
