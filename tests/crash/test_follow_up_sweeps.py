"""A follow-up fires once and is answered where its turn was, whichever commit a kill interrupts."""

import pytest
from chat_support import REPEAT, channel_of, fake_of

from bonnie import Bonnie, ToolContext, tool
from bonnie.platforms import base
from bonnie.testing import ScriptedModel, call, effect, last_said, sweep

API = "/bonnie/v1"


@tool(on_crash="retry")
def ship(ctx: ToolContext) -> str:
    ctx.follow_up("by time", after=0)
    ctx.follow_up("by signal", on="parcel")
    effect("ship", key=ctx.idempotency_key)
    return "shipped"


def script(prompt):
    if prompt.messages[-1].role == "tool":
        return "Shipped."
    return call("ship") if last_said(prompt) == "ship it" else last_said(prompt).splitlines()[0]


def make_agent(journal, **slack):
    base.LANDING_SECONDS = 0  # the fake takes a post at once
    return Bonnie(
        journal=journal,
        model=ScriptedModel(script),
        tools=[ship],
        channels=[channel_of("slack", **slack)],
        trigger_authorizer=lambda principal, key: True,
    )


def scenario(server):
    with fake_of("slack", rate=None) as fake:
        server.start(**fake.settings)
        fake.connect(server).say("ship it")
        server.expect("ship it")
        server.until(lambda: len(fake.texts()) >= 2)
        assert (
            server.post(f"{API}/signals/parcel", json={}, headers={"Idempotency-Key": "1"}).status_code == 202
        )
        server.until(lambda: len(fake.texts()) >= 3)
        server.settle()
        assert fake.texts() == ["Shipped.", "[follow-up] by time", "[follow-up] by signal"]
        assert REPEAT not in "".join(fake.texts())
        left = "SELECT id FROM follow_ups UNION ALL SELECT key FROM signals"
        assert (server.read(lambda db: db.all(left)), server.effects) == ([], ["ship"])


@pytest.mark.slow
def test_follow_ups_fire_once_at_every_kill_point():
    report = sweep(make_agent, scenario)
    assert report.kills > report.commits >= 12
