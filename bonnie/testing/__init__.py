"""For users' tests as much as Bonnie's own. Provisional: these names may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bonnie.testing.model import ScriptedModel, call, check_history, last_said
from bonnie.testing.probes import effect, pause

if TYPE_CHECKING:
    from bonnie.testing.crash.server import Server
    from bonnie.testing.crash.sweep import BrokenPromise, sweep
    from bonnie.testing.platforms import FakeDiscord, FakeGitHub, FakeSlack, FakeTelegram
    from bonnie.testing.stepping import run_until_idle

# Imported on first use: an application that only wants the scripted model pays for nothing else.
_MODULES = {
    "BrokenPromise": "crash.sweep",
    "Server": "crash.server",
    "sweep": "crash.sweep",
    "run_until_idle": "stepping",
    **dict.fromkeys(["FakeDiscord", "FakeGitHub", "FakeSlack", "FakeTelegram"], "platforms"),
}
__all__ = [
    "BrokenPromise",
    "FakeDiscord",
    "FakeGitHub",
    "FakeSlack",
    "FakeTelegram",
    "ScriptedModel",
    "Server",
    "call",
    "check_history",
    "effect",
    "last_said",
    "pause",
    "run_until_idle",
    "sweep",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'bonnie.testing' has no attribute {name!r}")
    return getattr(import_module(f"bonnie.testing.{_MODULES[name]}"), name)
