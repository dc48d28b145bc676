"""The SQLite file: connections, migrations and group commit."""

import errno
import fcntl
import os
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from sqlite_utils import Database

from bonnie.errors import ConfigError, JournalUnavailable
from bonnie.transactions import Reader, Transaction

MIGRATIONS = {int(path.name[:3]): path for path in sorted(Path(__file__).parent.glob("migrations/*.sql"))}
VERSION = max(MIGRATIONS)
BUSY_SECONDS = 5  # how long a lock held by a foreign program is waited out
GROUP_SECONDS = 0.02  # how long a group takes new members before it commits
URGENT_SHARE = 4  # urgent writers take all turns but one in this many, so that turns still end
READERS = 8

# The other errors of sqlite3 are mistakes in a statement, not faults of the file.
_FAULTS = (sqlite3.OperationalError, sqlite3.DatabaseError)


class _Group:
    """The transactions that share one commit."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.open = threading.Lock()  # held until the group has ended
        self.open.acquire()
        self.error: BaseException | None = None


class Journal:
    """A folder's `journal.db`. Nothing is opened before the first use."""

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self.folder = folder
        self.path = folder / "journal.db"
        self.on_ring: Callable[[str, str], None] = lambda topic, value: None
        self._create = create
        self._reset()
        _journals.add(self)

    def _reset(self) -> None:
        self._mutex = threading.Lock()
        self._opening = threading.Lock()
        self._opened = False
        self._writing = False
        self._waiting: deque[threading.Lock] = deque()
        self._urgent: deque[threading.Lock] = deque()
        self._turns_passed = 0
        self._group: _Group | None = None
        self._writer: Database | None = None
        self._write_lock = -1
        self._idle_readers: list[Database] = []
        self._reader_slots: SimpleQueue[None] = SimpleQueue()  # a semaphore, in C
        for _ in range(READERS):
            self._reader_slots.put(None)

    def open(self) -> None:
        """Create or migrate the file. Raises `ConfigError` if it cannot be used."""
        with self._opening:
            if self._opened:
                return
            if not self._create and not self.path.is_file():
                raise ConfigError(f"There is no journal in {self.folder}. Name its folder with --journal.")
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if self.path.exists():
                    self._refuse_newer()
                self.folder.chmod(0o700)
                if self._write_lock < 0:
                    self._write_lock = os.open(self.folder / "write.lock", os.O_RDWR | os.O_CREAT, 0o600)
                self._migrate()
            except (OSError, sqlite3.Error) as error:
                raise ConfigError(
                    f"The journal in {self.folder} cannot be used: {getattr(error, 'strerror', error)}."
                    " Set BONNIE_JOURNAL to a writable folder of its own."
                ) from None
            self._opened = True

    def close(self) -> None:
        """Close the connections that are not in use. The next use opens new ones."""
        with self._mutex:
            unused, self._idle_readers = self._idle_readers, []
            if self._writer is not None and not self._writing:
                unused.append(self._writer)
                self._writer = None
        for db in unused:
            db.close()

    def __del__(self) -> None:
        if self._write_lock >= 0:
            os.close(self._write_lock)

    @contextmanager
    def read(self) -> Iterator[Reader]:
        """A snapshot. Keep it short and never nest two: there are only a few connections."""
        self._require_open()
        self._reader_slots.get()
        with self._mutex:
            db = self._idle_readers.pop() if self._idle_readers else None
        try:
            db = db or self._connect()
            db.conn.execute("BEGIN")
            self._check_version(db)
            yield Reader(db)
        except sqlite3.Error as error:
            if db is not None:
                db.close()
                db = None
            raise _translated(error) from None
        finally:
            try:
                if db is not None:
                    db.conn.rollback()
                    with self._mutex:
                        self._idle_readers.append(db)
            finally:
                self._reader_slots.put(None)

    @contextmanager
    def transaction(self, *, urgent: bool = False) -> Iterator[Transaction]:
        """Leaves the block only when its changes are on disk; otherwise raises, with none saved.

        Threads take turns on one connection, each in a savepoint, and the last of a group commits
        for all. An `urgent` one, such as a webhook's acknowledgement waits for, passes the others.
        """
        self._require_open()
        self._take_turn(urgent)
        group = None
        try:
            joining = self._group is not None
            group = self._group or self._begin()
            db = self._writer
            assert db is not None
            tx = Transaction(db)
            if joining:
                db.execute("SAVEPOINT member")
            try:
                yield tx
                tx.flush()
            except BaseException as error:
                if joining and db.conn.in_transaction and type(error) not in _FAULTS:
                    db.execute("ROLLBACK TO member")
                else:
                    self._end(group, error)
                raise
        except sqlite3.Error as error:
            if type(error) in _FAULTS and self._group is not None:
                self._end(self._group, error)
            raise _translated(error) from None
        finally:
            self._pass_turn()
            if group is not None:
                # Even a refusal waits: it may rest on what an earlier member has yet to commit.
                with group.open:
                    pass
        if group.error is not None:
            raise JournalUnavailable(f"The journal cannot be written: {group.error}.")
        for topic, value in tx.rings:
            self.on_ring(topic, value)

    def backup(self, target: Path) -> None:
        """Write a consistent copy while others go on writing."""
        with self.read() as db, closing_database(target) as copy:
            db._db.conn.backup(copy)

    def _require_open(self) -> None:
        if not self._opened:
            self.open()

    def _connect(self) -> Database:
        connection = sqlite3.connect(
            self.path, BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=256
        )
        db = Database(connection, execute_plugins=False)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")  # erased conversations and spent tokens leave no trace
        db.execute("PRAGMA journal_size_limit = 8388608")
        db.execute("PRAGMA cache_size = -512")
        return db

    def _refuse_newer(self) -> None:
        with closing_database(self.path) as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise ConfigError(self._newer(version))

    def _check_version(self, db: Database) -> None:
        if (version := db.execute("PRAGMA user_version").fetchall()[0][0]) > VERSION:
            raise JournalUnavailable(self._newer(version))

    def _newer(self, version: int) -> str:
        return (
            f"The journal in {self.folder} has format {version}, newer than this Bonnie's {VERSION}."
            " Upgrade Bonnie."
        )

    def _migrate(self) -> None:
        self._lock_file()
        try:
            db = self._connect()
            try:
                version = db.execute("PRAGMA user_version").fetchone()[0]
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                if steps := [path.read_text() for number, path in MIGRATIONS.items() if number > version]:
                    script = "\n".join(steps)
                    db.conn.executescript(f"BEGIN IMMEDIATE;{script}\nPRAGMA user_version={VERSION};COMMIT;")
            except BaseException:
                db.close()
                raise
            self._writer = db
        finally:
            fcntl.lockf(self._write_lock, fcntl.LOCK_UN)

    def _lock_file(self) -> None:
        """Queue behind other processes' writers, whom SQLite's own busy handling would starve."""
        while True:
            try:
                fcntl.lockf(self._write_lock, fcntl.LOCK_EX)
                return
            except OSError as error:
                # The kernel sees processes, not threads, so two journals can look like a deadlock.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)

    def _take_turn(self, urgent: bool) -> None:
        with self._mutex:
            if not self._writing:
                self._writing = True
                return
            turn = threading.Lock()
            turn.acquire()
            (self._urgent if urgent else self._waiting).append(turn)
        turn.acquire()

    def _pass_turn(self) -> None:
        group = self._group
        is_last = not self._urgent and not self._waiting
        if group is not None and (is_last or time.monotonic() - group.began > GROUP_SECONDS):
            try:
                self._commit()
                self._end(group, None)
            except sqlite3.Error as error:
                self._end(group, error)
        with self._mutex:
            self._turns_passed += 1
            if self._urgent and (self._turns_passed % URGENT_SHARE or not self._waiting):
                self._urgent.popleft().release()
            elif self._waiting:
                self._waiting.popleft().release()
            else:
                self._writing = False

    def _begin(self) -> _Group:
        self._lock_file()
        group = self._group = _Group()
        try:
            db = self._writer = self._writer or self._connect()
            db.conn.execute("BEGIN IMMEDIATE")
            self._check_version(db)
        except BaseException as error:
            self._end(group, error)
            raise
        return group

    def _commit(self) -> None:
        """Every commit passes here, which is how the crash harness finds them."""
        assert self._writer is not None
        self._writer.execute("COMMIT")

    def _end(self, group: _Group, error: BaseException | None) -> None:
        if error is not None and self._writer is not None:
            with suppress(sqlite3.Error):
                self._writer.conn.rollback()
            if type(error) in _FAULTS:
                self._writer.close()
                self._writer = None
        group.error = error
        self._group = None
        fcntl.lockf(self._write_lock, fcntl.LOCK_UN)
        group.open.release()


@contextmanager
def closing_database(path: Path) -> Iterator[sqlite3.Connection]:
    connection = sqlite3.connect(path, BUSY_SECONDS)
    try:
        yield connection
    finally:
        connection.close()


def _translated(error: sqlite3.Error) -> Exception:
    return JournalUnavailable(f"The journal cannot be used: {error}.") if type(error) in _FAULTS else error


_journals: weakref.WeakSet[Journal] = weakref.WeakSet()
_inherited: list[object] = []


def _close_all() -> None:
    for journal in _journals:
        journal.close()


def _forget_all() -> None:
    for journal in _journals:
        _inherited.append(journal._writer)  # closing it here would roll back the parent's transaction
        journal._reset()


# An SQLite connection must not cross a fork.
os.register_at_fork(before=_close_all, after_in_child=_forget_all)
