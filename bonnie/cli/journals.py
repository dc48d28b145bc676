"""The `--journal` option of the commands that work on the file itself, with or without a server."""

import click

from bonnie.journal import Journal
from bonnie.runner.events.socket_relay import notify_once
from bonnie.settings import journal_folder


def _named(ctx: click.Context, parameter: click.Parameter, given: str | None) -> Journal:
    journal = Journal(journal_folder(given), create=False)
    journal.on_commit = lambda topic, value: notify_once(journal.folder, (topic, value))
    ctx.call_on_close(journal.close)
    return journal


journal_option = click.option(
    "--journal",
    metavar="FOLDER",
    callback=_named,
    help="The journal's folder.  [default: $BONNIE_JOURNAL, else .bonnie]",
)
