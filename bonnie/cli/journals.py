"""The options of the commands that work on the journal itself, with or without a server."""

import click

from bonnie.journal import Journal
from bonnie.runner.events.relays import notify_once
from bonnie.settings import journal_place


def _named(ctx: click.Context, parameter: click.Parameter, given: str | None) -> Journal:
    journal = Journal(journal_place(given), create=False)
    journal.on_commit = lambda topic, value: notify_once(journal, (topic, value))
    ctx.call_on_close(journal.close)
    return journal


journal_option = click.option(
    "--journal",
    metavar="FOLDER|URL",
    callback=_named,
    help="The journal's folder, or its PostgreSQL URL.  [default: $BONNIE_JOURNAL, else .bonnie]",
)
# For the commands that erase.
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first. Only a terminal is asked.")
vacuum_option = click.option(
    "--vacuum/--no-vacuum",
    default=True,
    show_default=True,
    help="Also clear old copies of the erased rows. On SQLite, a server's writes wait meanwhile.",
)


def warn_of_unreached_files(journal: Journal) -> None:
    """A command can reach PostgreSQL from a machine that does not have the sandbox's shared folder."""
    if (folder := journal.workspace_folder()) and not folder.is_dir():
        click.echo(
            f"This machine has no {folder}, so any sandbox files there remain."
            " Run `bonnie sandbox prune` on one that has it.",
            err=True,
        )
