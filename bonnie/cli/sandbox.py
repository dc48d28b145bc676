"""`bonnie sandbox prune`: remove the workspaces of finished runs."""

import math

import click

from bonnie import clock
from bonnie.cli.journals import journal_option
from bonnie.cli.prune import age
from bonnie.journal import Journal
from bonnie.operations.wording import plural
from bonnie.store import runs
from bonnie.store.transaction import ReadTransaction
from bonnie.tools.sandbox import workspace

FINISHED = ("completed", "failed", "cancelled", "retired")


@click.group()
def sandbox() -> None:
    """Look after the runs' workspaces."""


@sandbox.command()
@journal_option
@click.option(
    "--older-than", metavar="AGE", help="Only runs that have been idle this long, such as 7d or 12h."
)
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
def prune(journal: Journal, older_than: str | None, dry_run: bool) -> None:
    """Remove the files of finished runs, and keep their conversations.

    It is safe while the server runs. A run that gets another message starts from context/ again.
    """
    idle_since = clock.now() - age(older_than) if older_than else math.inf
    journal.open()
    count, root = 0, journal.workspace_folder()
    for folder in workspace.every_workspace(root) if root else ():
        # While this holds the journal's write lock, no turn can begin in the folder.
        with journal.read() if dry_run else journal.transaction() as db:
            if not _is_finished(db, folder.name, idle_since):
                continue
            if not dry_run:
                workspace.discard(folder)
        click.echo(folder.name)
        count += 1
    if root and not dry_run:
        workspace.remove_discarded(root)
    click.echo(f"{'Would remove' if dry_run else 'Removed'} {plural(count, 'workspace')}.")


def _is_finished(db: ReadTransaction, run_id: str, idle_since: float) -> bool:
    run = runs.find(db, run_id)
    return run is None or (run.state in FINISHED and run.job is None and run.updated_at <= idle_since)
