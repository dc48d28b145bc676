"""Guards on tasks and answers, on Core NATS and on JetStream."""

import pytest
from broker_support import answer, take, task
from guard_support import CARD, MAIL, NO_CARDS, Messages, leaks, traced

from bonnie import NatsTasks
from bonnie.testing import call

CORE = {"subject": "shop.tasks", "answer_subject": "shop.answers.a1", "result_subject": "shop.results"}
JETSTREAM = {"root_subject": "shop", "create_stream": True, "agent_id": "a1"}


@pytest.mark.parametrize("settings", [CORE, JETSTREAM])
def test_a_task_and_its_answer_are_checked(broker, make_agent, plain, results, settings):
    script = call("ask_human", question="How?"), lambda prompt: prompt.messages[-1].text
    agent = make_agent(*script, channels=[NatsTasks(url=broker.url, **settings)], guards=[Messages()])
    agent.start()
    broker.wait_for("shop.tasks" if settings is CORE else "shop.queries.a1")
    send = plain.publish if settings is CORE else plain.store
    send("shop.tasks", task("t1") | {"text": CARD})
    assert take(results)["error"] == NO_CARDS
    send("shop.tasks", task("t2") | {"text": MAIL})
    asked = {"version": 1, "agent_id": "a1"} | take(results)
    for text, field, expected in ((CARD, "error", NO_CARDS), (MAIL, "response", "(mail)")):
        send("shop.answers.a1", answer(asked) | {"message_id": field, "responses": [{"text": text}]})
        assert take(results)[field] == expected
    stages = [stage for stage, _ in traced(agent)]
    assert (leaks(agent), stages.count("declined"), stages.count("refused")) == ([], 2, 0)
