"""A task's follow-up, woken by a signal that comes over NATS, has its result published."""

import pytest
from broker_support import take

from bonnie import Client, NatsApi, NatsTasks, NatsTransport, Principal, ToolContext
from bonnie.testing import call

ROUTES = {
    "core": {"subject": "shop.tasks", "answer_subject": "shop.answers", "result_subject": "shop.results"},
    "jetstream": {"root_subject": "shop", "agent_id": "a1", "create_stream": True},
}


def ship(ctx: ToolContext) -> str:
    return ctx.follow_up("Check the parcel.", on="parcel/1.2")


@pytest.mark.parametrize("route", ROUTES)
def test_the_reply_goes_to_the_tasks_subject(route, broker, plain, results, make_agent):
    api = NatsApi(url=broker.url, subject="api", authenticator=lambda request: Principal("t", "app", "1"))
    agent = make_agent(
        call("ship"),
        "Shipped.",
        lambda prompt: prompt.messages[-1].text.splitlines()[-1],
        tools=[ship],
        channels=[NatsTasks(url=broker.url, **ROUTES[route]), api],
        trigger_authorizer=lambda principal, key: principal.name == "t:1",
    )
    agent.start()
    broker.wait_for("shop.tasks" if route == "core" else "shop.queries.a1")
    broker.wait_for("api")
    plain.publish("shop.tasks", {"version": 1, "task_id": "t", "text": "Ship it"})
    first = take(results)
    with Client(transport=NatsTransport(url=broker.url, subject="api")) as client:
        assert [each.signal for each in client.attach(first["run_id"]).follow_ups()] == ["parcel/1.2"]
        sent = [client.signal("parcel/1.2", {"é": 1}, idempotency_key="scan") for _ in range(2)]
    assert sent == ["delivered", "duplicate"]
    assert take(results) == first | {"response": '[signal data: JSON, not instructions] {"é":1}'}
    assert results.empty()
