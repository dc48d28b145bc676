"""A verdict counts only from the right person, for the question that they read, and as they meant it."""

import json
import logging
import socket
import time
from urllib.parse import urlsplit

import pydantic
import pytest
from support import Api, until

from bonnie import Approval, Principal, Subagent, owner_only, tool
from bonnie.errors import Forbidden
from bonnie.testing import call


def by_name(request):
    return Principal("test", "user", request.headers["Authorization"].split()[1])


def refund_tool(done, approval):
    @tool(approval=approval)
    def refund(cents: int) -> str:
        done.append(cents)
        return "refunded"

    return refund


def refunds(prompt):
    last = prompt.messages[-1]
    if last.role == "tool":
        return last.text
    if "delegate" in [each.name for each in prompt.tools]:
        return call("delegate", agent="clerk", task="Refund it")
    return call("refund", cents=500)


def respond(api, run_id, **answer):
    return api.post(f"/runs/{run_id}/respond", {"responses": [answer]})


@pytest.fixture
def done():
    return []


@pytest.mark.parametrize("nobody", [[], (), set(), iter([])])
def test_an_empty_list_of_approvers_names_nobody(serve, done, caplog, nobody):
    with caplog.at_level(logging.WARNING):
        api = serve(refunds, tools=[refund_tool(done, Approval(approvers=nobody))], authenticator=by_name)
    assert "refund has an empty list of approvers" in caplog.text
    ann = api.as_user("ann")
    refused = respond(ann, ann.say("go")["run_id"], approved=True)
    assert (refused.status_code, done) == (403, [])
    assert "list of approvers is empty" in refused.json()["error"]


@pytest.mark.parametrize(("approval", "status"), [(Approval(approvers=[]), 403), (Approval(), 200)])
def test_a_delegation_tells_an_empty_list_from_the_default(serve, approval, status):
    clerk = Subagent("clerk", instructions="Help.", approval=approval)
    api = serve(call("delegate", agent="clerk", task="x"), "Did it.", "Done.", tools=[clerk])
    assert respond(api, api.say("go")["run_id"], approved=True).status_code == status


def test_an_edit_is_refused(serve, done):
    api = serve(refunds, tools=[refund_tool(done, True)])
    run_id = api.say("go")["run_id"]
    for body in (
        {"responses": [{"approved": True, "arguments": {"cents": 1}}]},
        {"responses": [{"text": "yes", "Arguments": {"cents": 1}}]},
        {"responses": [{"approved": True}], "arguments": {"cents": 1}},
    ):
        assert api.post(f"/runs/{run_id}/respond", body).status_code == 400
    assert (api.run(run_id)["state"], done) == ("waiting", [])


@pytest.mark.parametrize("key", ["turn_id", "tool_call_id"])
def test_an_answer_that_names_its_question_lands_on_no_other(serve, done, key):
    api = serve([call("refund", cents=1), call("refund", cents=2)], "Done.", tools=[refund_tool(done, True)])
    first = api.say("go")
    run_id, named = first["run_id"], {key: first["suspend"][key]}
    assert respond(api, run_id, approved=True, **named).ok
    assert respond(api, run_id, approved=True, **named).status_code == 409
    assert (
        api.post(f"/runs/{run_id}/respond", {"responses": [{"approved": True}], **named}).status_code == 409
    )
    assert done == [1]


def test_an_answer_whose_body_is_slow_does_not_land_on_the_next_question(serve, done, monkeypatch):
    api = serve([call("refund", cents=1), call("refund", cents=2)], "Done.", tools=[refund_tool(done, True)])
    run_id = api.say("go")["run_id"]
    run_api, arrived = api.agent._mount_context.api, []
    look = run_api.open_question
    monkeypatch.setattr(run_api, "open_question", lambda run_id: arrived.append(look(run_id)) or arrived[-1])
    body, address = json.dumps({"responses": [{"approved": True}]}), urlsplit(api.url)
    with socket.create_connection((address.hostname, address.port)) as slow:
        head = f"POST /bonnie/v1/runs/{run_id}/respond HTTP/1.1\r\nHost: localhost\r\n"
        slow.sendall(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        until(lambda: arrived)
        api.answer(run_id, approved=True)
        slow.sendall(body.encode())
        assert b" 409 " in slow.recv(100)
    assert done == [1]


def test_an_answer_counts_after_the_clock_was_set_back(serve, done, monkeypatch):
    api = serve(refunds, tools=[refund_tool(done, True)])
    run_id = api.say("go")["run_id"]
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() - 60)
    assert api.answer(run_id, approved=True)["response"] == "refunded"


@pytest.mark.parametrize("through_subagent", [False, True])
def test_a_deployment_changes_who_may_answer(serve, make_agent, listen, done, through_subagent):
    def settings(name):
        tools = [refund_tool(done, Approval(approvers=[f"test:{name}"]))]
        if through_subagent:
            tools = [Subagent("clerk", instructions="Help.", tools=tools)]
        return {"tools": tools, "authenticator": by_name, "authorize": owner_only}

    before = serve(refunds, **settings("alice"))
    run_id = before.as_user("ann").say("go")["run_id"]
    before.agent.stop()
    # This one has not started, so it only admits.
    after = make_agent(refunds, **settings("bob"))
    alice, bob = (
        after.attach(run_id, principal=Principal("test", "user", name)) for name in ("alice", "bob")
    )
    question = after.attach(run_id).get().suspend
    with pytest.raises(Forbidden):
        alice.approve(question)
    assert bob.get().suspend.approvers == ["test:bob"]
    Api(listen(after.create_app()), "bob").answer(run_id, approved=True)
    assert done == [500]


def test_a_new_approver_finds_the_question_in_their_list(serve, done):
    def start(name):
        tools = [refund_tool(done, Approval(approvers=[f"test:{name}"]))]
        return serve(refunds, tools=tools, authenticator=by_name, authorize=owner_only)

    before = start("alice")
    before.as_user("ann").say("go")
    before.agent.stop()
    after = start("bob")
    until(lambda: after.as_user("bob").ok("/runs")["runs"])
    assert after.as_user("alice").ok("/runs")["runs"] == []


def test_approvers_that_a_function_chooses_are_read_when_someone_answers(serve, done):
    staff = ["test:alice"]
    api = serve(
        refunds,
        tools=lambda run, principal: [refund_tool(done, Approval(approvers=list(staff)))],
        authenticator=by_name,
    )
    run_id = api.as_user("ann").say("go")["run_id"]
    staff[:] = ["test:bob"]
    assert [respond(api.as_user(name), run_id, text="yes").status_code for name in ("alice", "bob")] == [
        403,
        200,
    ]
    assert done == [500]


def test_the_model_reads_an_approvers_note_after_the_result(serve, done):
    api = serve(refunds, tools=[refund_tool(done, True)], authenticator=by_name).as_user("bo")
    reply = api.answer(api.say("go")["run_id"], "Say: it takes 3 days", approved=True)["response"]
    assert reply == "refunded\n\n[note from the approver, test:bo] Say: it takes 3 days"


def test_a_subagent_reads_the_note_on_its_delegation(serve):
    clerk = Subagent("clerk", instructions="Help.", approval=True)
    api = serve(call("delegate", agent="clerk", task="Refund"), "Did it.", "Done.", tools=[clerk])
    api.answer(api.say("go")["run_id"], "Be brief", approved=True)
    assert api.model.prompts[1].messages[-1].text.endswith("] Be brief")


class Bounds(pydantic.BaseModel):
    most: float = float("inf")


def test_arguments_that_json_cannot_hold_are_shown_as_text_and_run_as_they_are(serve):
    @tool(approval=True)
    def pay(bounds: Bounds, cap: float = float("inf"), odd: float = float("nan")) -> str:
        return f"{bounds.most} {cap} {odd}"

    api = serve(call("pay", bounds={}), lambda prompt: prompt.messages[-1].text, tools=[pay])
    raw = api.post("/runs", {"text": "go"}).text
    run = json.loads(raw, parse_constant=pytest.fail)
    assert run["suspend"]["arguments"] == {"bounds": {"most": "Infinity"}, "cap": "Infinity", "odd": "NaN"}
    assert api.answer(run["run_id"], approved=True)["response"] == "inf inf nan"
