"""The corners of the protocol, against servers on the official SDK."""

import re
import sys
from pathlib import Path

import pytest
from hands_support import MCP_SERVER
from support import until

from bonnie import MCP
from bonnie.tools.mcp import model_name

pytest.importorskip("mcp", reason="needs the extra: pip install 'bonnie[mcp]'")


def test_an_announced_tool_is_offered(make_desk, tmp_path):
    desk = make_desk(tools=[server := MCP([*MCP_SERVER, tmp_path])])
    assert desk("grow") == "grown"
    until(lambda: "sprout" in [each.name for each in server.tools()])
    assert desk("sprout") == "new"


def test_odd_names_cursors_and_results(make_desk, monkeypatch):
    monkeypatch.setattr("bonnie.tools.mcp.connection.REFRESH_SECONDS", 0.05)
    server = MCP([sys.executable, Path(__file__).with_name("odd_server.py")], approval=True)
    desk = make_desk(tools=[server])
    (tool,) = server.tools()
    top, colours = tool.spec.parameters["properties"]
    assert all(re.fullmatch(r"[A-Za-z_]\w+", name) for name in (tool.name, top, colours))
    assert tool.spec.parameters["required"] == [top]
    asked = desk.send(tool.name, **{top: 2, colours: '["red"]'})
    assert asked["suspend"]["arguments"] == {"$top": 2, "filter[a]": ["red"]}
    assert (
        desk.api.answer(desk.run_id, approved=True)["response"] == 'Found.\n{"$top": 2, "filter[a]": ["red"]}'
    )
    until(lambda: "unannounced" in [each.name for each in server.tools()])


def test_an_approval_is_found_under_a_prefix_that_begins_with_a_digit():
    server = MCP([*MCP_SERVER], prefix="3d_", approval=True)
    assert server.approval_of(model_name("3d_print")) and not server.approval_of("print")
