"""The processes that run a SQLite journal. Each is alive while it holds its own lock file."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from filelock import FileLock

from bonnie.errors import JournalUnavailable
from bonnie.store.locks import OpenFile

FOLDER = "members"


class LockFileMember:
    def __init__(self, folder: Path, check_files: Callable[[], None]) -> None:
        self.id = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._folder = folder
        self._check_files = check_files
        self._lead: ExitStack | None = None
        check_files()
        try:
            (folder / FOLDER).mkdir(exist_ok=True)
            self._file = OpenFile(folder / FOLDER / self.id)
            # `live_members` may take the new file for a dead one. The node then joins again.
            if not self._file.try_lock():
                self._file.close()
        except OSError as error:
            raise JournalUnavailable(f"The journal cannot be joined: {error.strerror}.") from None

    def is_alive(self) -> bool:
        return self._file.is_in_place()

    def try_lead(self) -> bool:
        if self._lead is None:
            self._check_files()
            with suppress(OSError), ExitStack() as locks:
                # The folder is locked too, so that deleting the lock file lets no second leader in.
                if locks.enter_context(closing(OpenFile(self._folder, os.O_RDONLY))).try_lock():
                    path = self._folder / "owner.lock"
                    locks.enter_context(FileLock(path, thread_local=False, mode=0o600, blocking=False))
                    self._lead = locks.pop_all()
        return self._lead is not None

    def resign(self) -> None:
        if self._lead is not None:
            self._lead.close()
        self._lead = None

    def leave(self) -> None:
        self.resign()
        self._file.path.unlink(missing_ok=True)
        self._file.close()


def live_members(folder: Path) -> set[str]:
    """Also removes the files of the dead."""
    live = set()
    for path in folder.glob(f"{FOLDER}/*"):
        with suppress(FileNotFoundError), closing(OpenFile(path, os.O_RDONLY)) as probe:
            if probe.try_lock(shared=True):
                path.unlink()
            else:
                live.add(path.name)
    return live
