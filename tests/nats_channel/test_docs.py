"""The examples in the NATS pages run as they are written."""

import os
import re

import pytest
from support import ROOT


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run(example):
    exec(example, names := {})
    return names


@pytest.mark.parametrize(
    ("page", "subject", "printed"),
    [
        ("nats-tasks.md", "shop.queries.agent-1", "inv-9 completed"),
        ("nats-api.md", "shop.api.agent-1", "stand-in"),
    ],
)
def test_the_quick_start(broker, cleanup, capsys, page, subject, printed):
    os.environ.update(NATS_URL=broker.url, BONNIE_API_TOKEN="a-long-token")
    app, client, *_ = examples(page)
    (agent,) = run(app)["app"].extensions["bonnie"]
    cleanup.callback(agent.stop)
    agent.start()
    broker.wait_for(subject)
    run(client)
    assert printed in capsys.readouterr().out


def test_the_hosts_connection(broker, make_agent, cleanup):
    names = run(examples("nats.md")[0].replace("nats://127.0.0.1:4222", broker.url))
    agent = make_agent(channels=[names["tasks"]])
    nc, loop = names["connection"]()
    cleanup.callback(loop.call_soon_threadsafe, loop.stop)
    agent.start()
    broker.wait_for("shop.queries.agent-1")
    agent.stop()
    assert nc.is_connected
    names["asyncio"].run_coroutine_threadsafe(nc.close(), loop).result()
