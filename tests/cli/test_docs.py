import click
import pytest
from support import ROOT

from bonnie.cli import main
from bonnie.cli.chat.dialogue import CONTROLS
from bonnie.cli.runs import runs

PAGE = (ROOT / "docs" / "cli.md").read_text()
CONTEXT = click.Context(main)


@pytest.mark.parametrize("name", [*main.list_commands(CONTEXT), *(f"runs {name}" for name in runs.commands)])
def test_command_has_its_entry(name):
    assert f"`bonnie {name}" in PAGE


def test_flags_and_controls_are_listed():
    commands = [main.get_command(CONTEXT, name) for name in ("init", "dev", "chat", "serve")]
    commands += [command for name, command in runs.commands.items() if name != "delete"]
    flags = [[*each.opts, *each.secondary_opts] for command in commands for each in command.params]
    unlisted = [
        names for names in flags if names[0][0] == "-" and not any(f"`{name}" in PAGE for name in names)
    ]
    assert unlisted + [name for name in CONTROLS if f"`{name}`" not in PAGE] == []
