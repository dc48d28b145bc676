"""The broker configurations in config/deploy, with the settings that the docs give for them."""

import os

import pytest
from broker_support import certificate
from support import ROOT, until

from bonnie import (
    BonnieError,
    Client,
    ConfigError,
    NatsApi,
    NatsTaskClient,
    NatsTasks,
    NatsTransport,
    bearer_token,
)
from bonnie.testing import call

NAMES = {
    "root_subject": "shop",
    "stream": "shop-input",
    "result_stream": "shop-results",
    "event_stream": "shop-events",
}
API = "shop.api.agent-1"


def login(user):
    return {"username": user, "password": f"password-of-{user}"}


@pytest.fixture
def start(make_broker, make_agent, tmp_path):
    def make(config, **variables):
        for user in ("agent-1", "orders", "alice", "bob"):
            variables[f"{user.upper().replace('-', '_')}_PASSWORD"] = login(user)["password"]
        broker = make_broker(
            ROOT / "config/deploy" / config, variables | {"NATS_STORE": str(tmp_path / "store")}
        )
        os.environ.update(NATS_URL=broker.url)
        own = {"agent_id": "agent-1", "consumer": "shop-agents", "inbox_prefix": "_INBOX.agent-1"}
        inboxes = ["_INBOX.bonnieapi.alice", "_INBOX.bonnieapi.bob"]
        channels = [
            NatsTasks(**NAMES, **own, **login("agent-1"), create_stream=True),
            NatsApi(subject=API, authenticator=bearer_token("t"), inbox_prefix=inboxes, **login("agent-1")),
        ]
        make_agent(call("ask_human", question="Sure?"), lambda prompt: "Done.", channels=channels).start()
        broker.wait_for(API)
        broker.wait_for("shop.queries.agent-1")
        return broker

    return make


@pytest.fixture
def operator(cleanup):
    def make(user, inbox_of):
        transport = NatsTransport(subject=API, inbox_prefix=f"_INBOX.bonnieapi.{inbox_of}", **login(user))
        cleanup.callback(transport.close)
        return Client(token="t", transport=transport, retry_seconds=0)

    return make


def test_each_user_can_do_all_of_its_own_work(start, operator):
    broker = start("nats.conf")
    readers = {"result_consumer": "orders", "event_consumer": "orders", "inbox_prefix": "_INBOX.orders"}
    with NatsTaskClient(**NAMES, **readers, **login("orders")) as tasks:
        tasks.submit("t", "hi")
        asked = next(tasks.results(timeout=30))
        assert tasks.query(next(tasks.events(timeout=30))).state == "waiting"
        tasks.answer(asked, "Yes")
        assert next(tasks.results(timeout=30)).response == "Done."
        assert tasks.cancel(asked).cancel_status == "not_active"
    for user in ("alice", "bob"):
        assert operator(user, user).attach(asked.run_id).get().response == "Done."
    assert "Violation" not in broker.log


def test_nobody_can_use_anothers_inbox_or_subjects(start, operator, connect):
    broker = start("nats.conf")
    with pytest.raises(ConfigError, match=r"refuses a subscription to _INBOX\.bonnieapi\.alice"):
        operator("bob", "alice").at("desk").send("hi")
    with pytest.raises(ConfigError, match="refuses a subscription"):
        operator("orders", "alice").at("desk").send("hi")
    assert list(operator("alice", "alice").runs()) == []
    elsewhere = NatsTransport(subject="shop.api.agent-2", inbox_prefix="_INBOX.bonnieapi.bob", **login("bob"))
    with pytest.raises(BonnieError, match="does not let this client publish"):
        Client(transport=elsewhere, retry_seconds=0).info()
    elsewhere.close()
    for user, unreadable, unwritable in [
        (
            "bob",
            ["_INBOX.>", "_INBOX.bonnieapi.alice.*", API, f"{API}.control"],
            ["shop.tasks", "_INBOX.bonnieapi.alice.x"],
        ),
        (
            "orders",
            ["_INBOX.agent-1.>", "shop.tasks"],
            [API, "shop.results", "$JS.API.STREAM.DELETE.shop-input"],
        ),
        (
            "agent-1",
            ["_INBOX.orders.>", "shop.api.agent-2"],
            ["shop.tasks", "$JS.API.STREAM.PURGE.shop-input"],
        ),
    ]:
        plain = connect(broker.url, user=user, password=login(user)["password"])
        for subject in unreadable:
            plain.listen(subject)
        for subject in unwritable:
            plain.publish(subject, b"")
        refused = [subject.lower() for subject in unreadable + unwritable]
        until(lambda plain=plain, refused=refused: [each.split('"')[1] for each in plain.errors] == refused)


def test_the_tls_configuration(start, operator, tmp_path):
    cert, key = certificate(tmp_path)
    os.environ["NATS_CA"] = cert
    assert start("nats-tls.conf", NATS_SERVER_CERT=cert, NATS_SERVER_KEY=key).url.startswith(
        "tls://127.0.0.1"
    )
    assert operator("alice", "alice").at("desk").send("hi").suspend.prompt == "Sure?"
