"""The shell, an MCP call and `delegate`, each killed before and after every commit."""

import base64
from functools import partial

import pytest
from hands_support import mcp_over_http, needs_bubblewrap, obey, order

from bonnie import MCP, Bonnie, Sandbox, Subagent, tool
from bonnie.testing import ScriptedModel, effect, sweep

CONFIRMED = "A person confirms that it took effect"


def with_shell(journal):
    return Bonnie(journal=journal, model=ScriptedModel(obey), sandbox=Sandbox())


def with_mcp(journal, url):
    ledger = MCP(url, headers={"Authorization": "Bearer ledger-secret"})
    return Bonnie(journal=journal, model=ScriptedModel(obey), tools=[ledger])


@tool(approval=True)
def pay(cents: int) -> str:
    effect(f"pay {cents}")
    return "paid"


def with_subagent(journal):
    clerk = Subagent("clerk", instructions="Pay.", tools=[pay])
    return Bonnie(journal=journal, model=ScriptedModel(obey), tools=[clerk])


@needs_bubblewrap
def test_shell_on_an_attachment_runs_once():
    asked = []

    def scenario(server):
        file = {"filename": "a.txt", "data": base64.b64encode(b"once\n").decode()}
        run_id = server.send(order("shell", command="cat attachments/* | tee -a log"), files=[file])
        response = server.wait(run_id).response
        asked.append(CONFIRMED in response)
        assert response == "once\n" or CONFIRMED in response
        assert (server.journal / "workspaces" / run_id / "log").read_text() == "once\n"

    sweep(with_shell, scenario)
    assert any(asked)


def test_mcp_call_runs_once_whatever_the_server_hints(tmp_path):
    pytest.importorskip("mcp", reason="needs the extra: pip install 'bonnie[mcp]'")
    asked = []

    def scenario(server):
        (tmp_path / "ledger").write_text("")
        response = server.wait(server.send(order("pay", cents=5))).response
        asked.append(CONFIRMED in response)
        assert response == "paid 5" or CONFIRMED in response
        assert (tmp_path / "ledger").read_text() == "5\n"

    with mcp_over_http(tmp_path) as url:
        sweep(partial(with_mcp, url=url), scenario)
    assert any(asked)


def test_delegated_call_is_approved_in_the_parent_and_runs_once():
    def scenario(server):
        run_id = server.send(order("delegate", agent="clerk", task=order("pay", cents=5)))
        server.answer(run_id, "approve")
        server.settle()
        run = server.wait(run_id)
        assert run.response == "paid" or CONFIRMED in run.response
        assert server.effects == ["pay 5"]
        assert len(server.get(f"/bonnie/v1/runs/{run_id}/children").json()) == 1
        assert run.total_usage.input_tokens == 40

    sweep(with_subagent, scenario)
