"""A task's result is published however its question is settled."""

import pytest
from broker_support import take

from bonnie import Approval, File, NatsTasks, ToolContext, tool
from bonnie.testing import call

ROUTES = {
    "core": {"subject": "shop.tasks", "answer_subject": "shop.answers", "result_subject": "shop.results"},
    "jetstream": {"root_subject": "shop", "agent_id": "a1", "create_stream": True},
}


@pytest.fixture(params=ROUTES)
def ask(request, broker, plain, results, make_agent):
    """`ask(approval)`: a task's run, which waits on the first of two calls, and the task's first result."""

    def start(approval=True, receipts=()):
        @tool(approval=approval)
        def pay(ctx: ToolContext) -> str:
            for receipt in receipts:
                ctx.attach(receipt)
            return "paid"

        channel = NatsTasks(url=broker.url, **ROUTES[request.param])
        agent = make_agent([call("pay"), call("pay")], "Done.", "Hello.", tools=[pay], channels=[channel])
        agent.start()
        broker.wait_for("shop.tasks" if request.param == "core" else "shop.queries.a1")
        plain.publish("shop.tasks", {"version": 1, "task_id": "t", "text": "Pay twice"})
        first = take(results)
        assert first["state"] == "waiting"
        return agent.attach(first["run_id"]), first

    return start


def test_each_outcome_of_an_answer_from_outside_is_published_once(ask, results):
    run, first = ask()
    run.approve(run.get().suspend)
    second = take(results)
    assert second["suspend"]["tool_call_id"] == run.get().suspend.tool_call_id
    run.approve(run.get().suspend)
    identity = {key: value for key, value in first.items() if key != "suspend"}
    assert take(results) == identity | {"state": "completed", "response": "Done."}
    run.send("A later message is no part of the task")
    assert results.empty()


def test_a_result_lists_the_attached_files(ask, results):
    run, _ = ask(receipts=[File("receipt.txt", "text/plain", b"paid")])
    [file] = run.approve(run.get().suspend).files
    assert [(each["filename"], each["url"]) for each in take(results)["files"]] == [("receipt.txt", file.url)]


def test_the_outcome_of_an_expiry_is_published(ask, results):
    ask(Approval(expires=0.05))
    assert take(results)["response"] == "Done."


def test_a_withdrawn_question_gives_no_result(ask, plain, results):
    run, _ = ask()
    run.cancel()
    plain.publish("shop.tasks", {"version": 1, "task_id": "later", "text": "Hello"})
    assert take(results)["task_id"] == "later"
    assert results.empty()
