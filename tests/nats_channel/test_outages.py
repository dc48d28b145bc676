"""A task waits out a provider's outage, and gets one result."""

import pytest
from broker_support import take
from support import until

from bonnie import NatsTasks
from bonnie.errors import ModelUnavailable
from bonnie.store import outages
from bonnie.testing import call

ROUTES = {
    "core": {"subject": "shop.tasks", "answer_subject": "shop.answers", "result_subject": "shop.results"},
    "jetstream": {"root_subject": "shop", "agent_id": "a1", "create_stream": True},
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_task_and_an_answer_from_outside_both_wait(route, broker, plain, results, make_agent, clock):
    replies = [down := ModelUnavailable("The provider answered 503.")]
    agent = make_agent(lambda prompt: replies[-1], channels=[NatsTasks(url=broker.url, **ROUTES[route])])

    def outlast(reply):
        def waits():
            with agent._journal.read() as db:
                return outages.current(db)

        until(waits)
        replies.append(reply)
        clock.advance(130)
        return take(results)

    agent.start()
    broker.wait_for("shop.tasks" if route == "core" else "shop.queries.a1")
    plain.publish("shop.tasks", {"version": 1, "task_id": "t", "text": "Plan it"})
    run = agent.attach(outlast(call("ask_human", question="Which?"))["run_id"])
    replies.append(down)
    run.respond(run.get().suspend, "That one", wait=False)
    assert outlast("Done.").get("response") == "Done."
    assert results.empty()
