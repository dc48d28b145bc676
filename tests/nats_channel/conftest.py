from contextlib import ExitStack

import pytest
from broker_support import Plain, nats_server
from support import until

from bonnie import NatsTasks


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def make_broker(tmp_path, cleanup):
    return lambda config="", env=None: cleanup.enter_context(nats_server(tmp_path, config, env))


@pytest.fixture
def broker(make_broker):
    return make_broker()


@pytest.fixture
def connect(cleanup):
    """`connect(url, **options)`: a plain nats-py connection."""

    def make(url, **options):
        plain = Plain(url, **options)
        cleanup.callback(plain.close)
        return plain

    return make


@pytest.fixture
def plain(broker, connect):
    return connect(broker.url)


@pytest.fixture
def results(plain):
    return plain.listen("shop.results")


@pytest.fixture
def start(broker, make_agent, results, tmp_path):
    """`start(*script, **settings)`: an agent on JetStream under `shop`, unless a module has its own."""

    def make(*script, tools=(), agent_id="a1", waits=True, **options):
        options = {"root_subject": "shop", "create_stream": True} | options
        channel = NatsTasks(url=broker.url, agent_id=agent_id, **options)
        agent = make_agent(*script, tools=tools, channels=[channel], journal=tmp_path / agent_id)
        agent.channel, agent.prompts = channel, agent._profile.model.prompts
        until(lambda: f"shop.queries.{agent_id}" not in broker.subscriptions())
        agent.start()
        if waits:
            broker.wait_for(f"shop.queries.{agent_id}")
        return agent

    return make
