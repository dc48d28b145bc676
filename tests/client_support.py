"""An agent for the tests of the Python client and the command line. The first word picks what it does."""

import json
import threading

from click.testing import CliRunner

from bonnie import File, Principal, ToolContext, Unauthenticated, tool
from bonnie.cli import main
from bonnie.errors import ModelError
from bonnie.testing import ScriptedModel, call, last_said

READY = "\x1b[?2004h"  # the chat's prompt turns bracketed paste on once it reads keys
HOSTILE = "a\x1b]0;title\x07b\x1b[2Jc\x9b31md\re\x08f\u202eg"
REPORT = File("Übersicht.png", "image/png", bytes(range(256)) * 300)
HOSTILE_SPELLED = r"a\x1b]0;title\x07b\x1b[2Jc\x9b31md\re\x08f\u202eg"


def by_name(request):
    """An authenticator whose tokens are the callers' names."""
    name = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if name not in ("ada", "bob"):
        raise Unauthenticated("The bearer token is wrong.")
    return Principal("test", "user", name)


class Desk:
    def __init__(self):
        self.refunds = []
        self.holding = threading.Event()
        self.release = threading.Event()
        self.model = ScriptedModel(self._step)

        @tool(approval=True)
        def refund(cents: int) -> str:
            self.refunds.append(cents)
            return "refunded"

        def noisy(text: str) -> str:
            return text

        def export(ctx: ToolContext) -> str:
            ctx.attach(REPORT)
            return "attached"

        self.settings = {"model": self.model, "tools": [refund, noisy, export], "name": "desk"}

    def _step(self, prompt):
        if prompt.system.startswith("Summarise"):
            return "They talked."
        if prompt.messages[-1].role == "tool":
            return f"got {prompt.messages[-1].text}"
        said = last_said(prompt)
        if said == "hold" and not self.release.is_set():
            self.holding.set()
            return self.release
        return {
            "ask": call("ask_human", question="Which floor?", options=["Ground", "Top"]),
            "count": call("ask_human", question="How many?", options=["2", "4"]),
            "refund": ["I will refund it.", call("refund", cents=250)],
            "fail": ModelError(f"The model is down. {HOSTILE}"),
            "export": call("export"),
            "json": json.dumps({"floor": 2}),
            "hostile": [HOSTILE, call("noisy", text=HOSTILE)],
            "hostile question": call("ask_human", question=HOSTILE, options=[HOSTILE]),
        }.get(said, f"echo {said}")


def has_controls(text):
    return any(not each.isprintable() for each in text.replace("\n", ""))


def bonnie(*arguments, stdin=None):
    """Run the command in this process."""
    return CliRunner().invoke(
        main, list(map(str, arguments)), input=stdin, catch_exceptions=False, color=True
    )
