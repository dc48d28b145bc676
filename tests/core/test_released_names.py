"""Programs import these names, so each stays at its path wherever its code moves. Only ever add to them."""

import subprocess
import sys
from importlib import import_module
from importlib.metadata import entry_points

import pytest

import bonnie

RELEASED = {
    "bonnie": """
        Approval Bonnie BonnieError Channel Client ConfigError Conversation Destination Discord Dispatch
        Event File Fire GitHub Limits MCP Model NatsApi NatsTaskClient NatsTasks NatsTransport Principal
        Run Sandbox Schedule Slack Subagent Suspend Telegram ToolContext ToolError TurnFailed
        Unauthenticated Usage allow_anonymous bearer_token load_env owner_only tool __version__
    """,
    "bonnie.cli": "main",
    "bonnie.client": "Client",
    "bonnie.cron": "Dispatch Fire Schedule",
    "bonnie.errors": """
        BadRequest BonnieError ConfigError Conflict ContextOverflow Forbidden InvalidRunId JournalUnavailable
        MethodNotAllowed ModelError NotFound Overloaded RunActive RunNotWaiting RunRetired RunWaiting
        TooLarge ToolError TurnFailed TurnStopped Unauthenticated Unavailable UnknownTurnPolicy
    """,
    "bonnie.gunicorn": "",
    "bonnie.protocols": "ChatModel Progress Prompt Reply ToolSpec",
    "bonnie.stopping": "Stop",
    "bonnie.testing": """
        BrokenPromise FakeDiscord FakeGitHub FakeSlack FakeTelegram ScriptedModel Server call check_history
        effect last_said pause sweep
    """,
    "bonnie.testing.platforms": """
        Call Delivery FakeDiscord FakeGitHub FakePlatform FakeSlack FakeTelegram Posted Reply
    """,
    "bonnie.testing.plugin": "crash_server make_agent",
    "bonnie.values": """
        Answer Cancellation Child Destination Event File Limits Message Principal Run Snapshot Submission
        Suspend ToolCall Usage
    """,
    "bonnie.views.chat": "Channel Heard Part Payload Press Refused TryLater",
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_import(path):
    module = import_module(path)
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


def test_a_name_is_one_object_at_each_of_its_paths():
    found = {}
    for path, names in RELEASED.items():
        if not path.startswith("bonnie.testing"):  # its `Reply` is a platform's, not a model's
            for name in names.split():
                value = getattr(import_module(path), name)
                assert found.setdefault(name, value) is value, f"{path}.{name}"


def test_a_star_import_gives_every_top_level_name():
    assert set(RELEASED["bonnie"].split()) - {"__version__"} <= set(bonnie.__all__)
    assert [name for name in bonnie.__all__ if not hasattr(bonnie, name)] == []


def test_the_command_loads():
    [command] = entry_points(group="console_scripts", name="bonnie")
    assert command.load() is import_module("bonnie.cli").main


@pytest.mark.slow
@pytest.mark.parametrize("path", RELEASED)
def test_each_path_can_be_a_programs_first_import(path):
    """An import cycle shows only when it is entered from the wrong end."""
    subprocess.run([sys.executable, "-c", f"import {path}"], check=True)
