"""Opens paths below one folder, whatever links are in it or are put there meanwhile.

A path is walked a name at a time from open descriptors, and the kernel never follows a link, so
there is no gap between checking a path and using it.
"""

import errno
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from bonnie.errors import ToolError
from bonnie.settings import for_system
from bonnie.values import new_id

MAX_LINKS = 40
DEEPEST = 64
MAX_PATH = 4096

FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass(frozen=True)
class Place:
    """A name in an open folder. `path` leads to it from the root, through no link."""

    folder: int
    name: str
    path: str

    def open_file(self) -> BinaryIO:
        # Without O_NONBLOCK, opening a pipe waits for a writer.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        descriptor = os.open(self.name, flags, dir_fd=self.folder)
        try:
            self._require_file(os.fstat(descriptor).st_mode)
        except ToolError:
            os.close(descriptor)
            raise
        return os.fdopen(descriptor, "rb")

    @contextmanager
    def open_folder(self) -> Iterator[int]:
        descriptor = os.open(self.name, FOLDER_FLAGS, dir_fd=self.folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def status(self) -> os.stat_result:
        return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)

    def replace(self, data: bytes, owner: int | None) -> None:
        """Write the whole file or, after a crash or a full disk, leave the old one."""
        mode = stat.S_IFREG | 0o644
        with suppress(FileNotFoundError):
            mode = self.status().st_mode
        self._require_file(mode)
        draft = f".draft-{new_id()}"
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fchmod(descriptor, mode & 0o777)
                if owner is not None:
                    os.fchown(descriptor, owner, owner)
                os.fsync(descriptor)
            os.rename(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
            os.fsync(self.folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=self.folder)

    def _require_file(self, mode: int) -> None:
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
            raise ToolError(f"{self.path} is {kind}, not a regular file.")


@dataclass(frozen=True)
class Root:
    """A folder, and the absolute `names` by which a model or a link may speak of it."""

    folder: Path
    names: tuple[str, ...]
    owner: int | None = None  # the user and group of what is created, if not this process's

    def below(self, path: str) -> str | None:
        """What follows one of this root's names in an absolute path."""
        found = (path[len(name) :] for name in self.names if f"{path}/".startswith(f"{name}/"))
        return next(found, None)

    @contextmanager
    def locate(self, path: str, *, make_folders: bool = False) -> Iterator[Place]:
        """The place that a path leads to, which need not exist. Failures in the block name the path."""
        if "\0" in path or len(path) > MAX_PATH:
            raise ToolError(f"A path has at most {MAX_PATH} characters, and no NUL.")
        try:
            with ExitStack() as cleanup:
                folders = [os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)]
                cleanup.callback(_close_down_to, folders, 0)
                yield self._walk(for_system(path), folders, make_folders)
        except OSError as error:
            raise ToolError(f"{path}: {error.strerror}.") from None

    def _walk(self, path: str, folders: list[int], make_folders: bool) -> Place:
        outside = ToolError(f"{path} leads outside {self.names[0]}.")
        ahead: deque[str] = deque()
        behind: list[str] = []
        links = 0

        def turn_to(target: str) -> None:
            if target.startswith("/"):
                if (rest := self.below(target)) is None:
                    raise outside
                _close_down_to(folders, 1)
                behind.clear()
                target = rest
            ahead.extendleft(name for name in reversed(target.split("/")) if name not in ("", "."))

        turn_to(path)
        while ahead:
            name = ahead.popleft()
            if name == "..":
                if not behind:
                    raise outside
                behind.pop()
                os.close(folders.pop())
            elif target := _link_target(folders[-1], name):
                if (links := links + 1) > MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                turn_to(target)
            elif not ahead:
                return Place(folders[-1], name, "/".join([*behind, name]))
            elif len(behind) >= DEEPEST:
                raise ToolError(f"{path} is more than {DEEPEST} folders deep.")
            else:
                if make_folders and ".." not in ahead:
                    self._make_folder(folders[-1], name)
                folders.append(os.open(name, FOLDER_FLAGS, dir_fd=folders[-1]))
                behind.append(name)
        return Place(folders[-1], ".", "/".join(behind) or ".")

    def _make_folder(self, parent: int, name: str) -> None:
        with suppress(FileExistsError):
            os.mkdir(name, 0o755, dir_fd=parent)
            if self.owner is not None:
                os.chown(name, self.owner, self.owner, dir_fd=parent, follow_symlinks=False)


def _link_target(folder: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:  # it is no link; any other fault shows when it is opened
        return ""


def _close_down_to(descriptors: list[int], count: int) -> None:
    while len(descriptors) > count:
        os.close(descriptors.pop())
