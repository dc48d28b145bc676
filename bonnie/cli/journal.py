"""`bonnie journal copy`: move a journal between SQLite and PostgreSQL."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from bonnie.journal import Journal
from bonnie.operations import transfer
from bonnie.operations.wording import plural
from bonnie.settings import journal_place
from bonnie.tools.sandbox.workspace import WORKSPACES, every_workspace


@click.group()
def journal() -> None:
    """Move a journal to another database."""


def _place(ctx: click.Context, parameter: click.Parameter, given: str) -> Path | str:
    if not given.strip():  # as from a variable that is not set, which must not mean the default journal
        raise click.BadParameter("it is empty. Give a folder or a postgresql:// URL.")
    return journal_place(given)


@journal.command()
@click.argument("source", metavar="FROM", callback=_place)
@click.argument("target", metavar="TO", callback=_place)
def copy(source: Path | str, target: Path | str) -> None:
    """Copy the whole journal FROM one folder or PostgreSQL URL TO another.

    Stop the servers first. TO must be new or empty. FROM may also be a file from `bonnie backup`.
    """
    try:
        with _opened(source) as old, closing(Journal(target)) as new:
            counts = transfer.copy(old, new)
            files = old.workspace_folder()
            has_files = files is not None and bool(every_workspace(files))
    except OSError as error:
        raise click.ClickException(f"Nothing was copied: {error.strerror}: {error.filename}") from None
    click.echo(
        f"Copied {plural(counts['runs'], 'run')} ({plural(sum(counts.values()), 'row')}) to {new.name}."
    )
    click.echo("Set BONNIE_JOURNAL to it. Start no server on the old one, or unfinished work is done twice.")
    if files and has_files:
        where = new.folder or "the folder that Sandbox(shared_folder=) names"
        click.echo(f"The sandbox's files are not in the journal. Move {files / WORKSPACES} into {where}.")


@contextmanager
def _opened(place: Path | str) -> Iterator[Journal]:
    """A backup is opened as a temporary copy, since opening writes to a journal."""
    if not (isinstance(place, Path) and place.is_file()):
        with closing(Journal(place, create=False)) as opened:
            yield opened
        return
    # Such a file may be in use, or have its newest commits in the log beside it.
    if place.with_name(f"{place.name}-wal").exists() or place.with_name("write.lock").exists():
        raise click.ClickException(f"{place} is in a journal's folder. Name the folder: {place.parent}")
    with place.open("rb") as file:
        header = file.read(64)  # its last four bytes hold the journal's format
    if not header.startswith(b"SQLite format 3\0") or not any(header[60:]):
        raise click.ClickException(f"{place} is not a file from `bonnie backup`.")
    with tempfile.TemporaryDirectory(prefix="bonnie-restore-") as folder:
        shutil.copyfile(place, Path(folder, "journal.db"))
        with closing(Journal(Path(folder), create=False)) as opened:
            yield opened
