"""A model that makes whichever call a message spells out, and ways to look at processes."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from support import reserved_port, until

from bonnie.testing import call, last_said

needs_bubblewrap = pytest.mark.skipif(
    shutil.which("bwrap") is None, reason="needs bubblewrap: apt-get install bubblewrap"
)
MCP_SERVER = [sys.executable, str(Path(__file__).parent / "tools" / "ledger_server.py")]


def order(name, /, **arguments):
    return json.dumps([name, arguments])


def obey(prompt):
    """Makes the call that `order` wrote, and replies with its result."""
    last = prompt.messages[-1]
    if last.role == "tool":
        return f"ERROR {last.text}" if last.is_error else last.text
    name, arguments = json.JSONDecoder().raw_decode(last_said(prompt))[0]
    return call(name, **arguments)


class Desk:
    """One conversation with an obeying agent: `desk("read_file", path="a")` gives the result's text."""

    def __init__(self, api, journal, address="desk"):
        self.api, self.journal = api, journal
        self.run_id = api.ok(f"/addresses/{address}", {})["run_id"]
        self.folder = journal / "workspaces" / self.run_id

    def __call__(self, name, /, **arguments):
        reply = self.send(name, **arguments)
        assert reply["state"] == "completed", reply
        return reply["response"]

    def send(self, name, /, **arguments):
        return self.api.ok(f"/runs/{self.run_id}", {"text": order(name, **arguments)})

    def begin(self, name, /, **arguments):
        self.api.ok(
            f"/runs/{self.run_id}", {"text": order(name, **arguments)}, headers={"Prefer": "respond-async"}
        )

    def json(self, name, /, **arguments):
        return json.loads(self(name, **arguments))

    def sh(self, command, **arguments):
        return self("shell", command=command, **arguments)

    def another(self, address="other"):
        return Desk(self.api, self.journal, address)


@contextmanager
def mcp_over_http(folder):
    """The ledger server's URL, which is the same at each start in one folder."""
    port, ledger = folder / "port", folder / "ledger"
    if not port.exists():
        port.write_text(str(reserved_port()))
    ledger.write_text("")
    with subprocess.Popen([*MCP_SERVER, folder, port]) as process:
        try:
            until(ledger.read_text)
            yield f"http://127.0.0.1:{port.read_text()}/mcp"
        finally:
            process.kill()


def running(*command):
    """The live processes whose command line ends with these words."""
    words = list(map(str, command))
    return [
        each
        for each in psutil.process_iter(["cmdline"])
        if (each.info["cmdline"] or [])[-len(words) :] == words
    ]
