"""The `bonnie` command."""

from importlib import import_module
from typing import Any

import click

from bonnie.cli.terminal import one_line
from bonnie.errors import BonnieError
from bonnie.redaction import scrub
from bonnie.settings import load_env
from bonnie.version import VERSION

# Each lives in the module of its name, which is imported only when the command is used.
COMMANDS = (
    "approvals",
    "backup",
    "chat",
    "dev",
    "doctor",
    "erase",
    "eval",
    "init",
    "journal",
    "prune",
    "runs",
    "sandbox",
    "schedules",
    "serve",
    "setup",
    "trace",
    "usage",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted([*COMMANDS, *super().list_commands(ctx)])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return super().get_command(ctx, cmd_name)
        command: click.Command = getattr(import_module(f"bonnie.cli.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            if ctx._protected_args[:1] not in (["dev"], ["init"], ["serve"]):  # each worker reads its own
                load_env()
            return super().invoke(ctx)
        except BonnieError as error:
            raise click.ClickException(one_line(scrub(str(error)))) from None


@click.group(cls=_Commands)
@click.version_option(VERSION, message="bonnie %(version)s")
def main() -> None:
    """Run and operate a durable LLM agent."""


@main.command()
def version() -> None:
    """Print Bonnie's version."""
    click.echo(f"bonnie {VERSION}")
