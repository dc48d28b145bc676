import threading

import pytest
from hands_support import obey, order
from support import until

from bonnie import Approval, ConfigError, Limits, Principal, Sandbox, Subagent, ToolContext, tool
from bonnie.testing import ScriptedModel, call


def helper(*tools, name="helper", **settings):
    return Subagent(name, instructions=f"You are {name}.", tools=tools, **settings)


def handed(name, /, **arguments):
    """The arguments of a `delegate` call whose child makes this call."""
    return {"agent": "helper", "task": order(name, **arguments)}


def children(api, run_id):
    return [each["id"] for each in api.ok(f"/runs/{run_id}/children")]


def total_input(api, run_id):
    (listed,) = [each for each in api.ok("/runs")["runs"] if each["run_id"] == run_id]
    return listed["total_usage"]["input_tokens"]


def by_header(request):
    return Principal("token", "user", request.headers["Authorization"].removeprefix("Bearer "))


def whoami(ctx: ToolContext) -> str:
    return ctx.principal.name


def test_child_has_its_own_instructions_tools_and_model(make_desk):
    def parents_own() -> None: ...

    model = ScriptedModel(obey)
    desk = make_desk(
        instructions="Lead.", tools=[parents_own, helper(whoami, model=model, description="Knows.")]
    )
    reply = desk.send("delegate", **handed("whoami"))
    assert reply["response"] == "token:operator"
    assert reply["usage"] == {"input_tokens": 40, "output_tokens": 20}
    prompt = model.prompts[0]
    assert prompt.system == "You are helper."
    assert {each.name for each in prompt.tools} == {"whoami", "ask_human", "request_approval"}
    assert [each.text for each in prompt.messages[1:]] == [order("whoami")]
    assert desk.api.model.prompts[0].tools[-1].description.endswith("- helper: Knows.")
    (child,) = children(desk.api, desk.run_id)
    assert desk.api.run(child)["state"] == "completed"
    assert "Choose from: helper" in desk("delegate", agent="other", task="x")
    assert desk("delegate", agent="helper", task=" ") == "ERROR The task is blank."


def test_delegation_waits_for_its_own_subagents_approval(make_desk):
    long_tasks = Approval(approvers=["token:operator"], when=lambda call: len(call["task"]) > 3)
    yes = ScriptedModel(lambda prompt: "Yes.")
    desk = make_desk(
        tools=[
            helper(tool(whoami, approval=True), approval=Approval(approvers=["token:operator"])),
            helper(name="picky", model=yes, approval=long_tasks),
            helper(name="free", model=yes),
        ]
    )
    asked = desk.send("delegate", **handed("whoami"))["suspend"]
    assert (asked["tool"], asked["approvers"]) == ("delegate", ["token:operator"])
    assert children(desk.api, desk.run_id) == []
    assert desk.api.answer(desk.run_id, "approve")["suspend"]["tool"] == "whoami"
    assert desk.api.answer(desk.run_id, "approve")["response"] == "token:operator"
    assert desk.send("delegate", agent="picky", task="long")["state"] == "waiting"
    assert desk.api.answer(desk.run_id, "reject")["response"].startswith("ERROR")
    assert len(children(desk.api, desk.run_id)) == 1
    assert desk("delegate", agent="picky", task="x") == desk("delegate", agent="free", task="long") == "Yes."


def test_approvals_that_one_tool_cannot_hold_are_refused_at_start_up(make_agent):
    with pytest.raises(ConfigError, match="differ only in when"):
        make_agent(tools=[helper(approval=True), helper(name="b", approval=Approval(approvers=["slack:U1"]))])


def test_waiting_parents_hold_no_thread(make_desk):
    desk = make_desk(tools=[helper(helper(whoami))], limits=Limits(turns=1))
    assert desk("delegate", **handed("delegate", **handed("whoami"))) == "token:operator"
    assert total_input(desk.api, desk.run_id) == 60


def test_failed_child_is_an_error_result(make_desk):
    desk = make_desk(tools=[helper(model=ScriptedModel())])
    assert (
        desk("delegate", agent="helper", task="x")
        == "ERROR The subagent failed: The script has no step left."
    )


def test_depth_is_bounded(make_desk):
    desk = make_desk(tools=[helper(helper(whoami))], limits=Limits(depth=1))
    assert "limited to a depth of 1" in desk("delegate", **handed("delegate", **handed("whoami")))


def test_fan_out_is_bounded_for_each_turn(serve):
    thrice = [call("delegate", agent="helper", task="x") for _ in range(3)]
    worker = helper(model=ScriptedModel(lambda prompt: "ok"))
    api = serve(thrice, "Done.", thrice[0], "Done.", tools=[worker], limits=Limits(fan_out=2))
    run_id = api.say("go")["run_id"]
    api.ok(f"/runs/{run_id}", {"text": "again"})
    results = [text for role, text in api.history(run_id) if role == "tool"]
    assert results == ["ok", "ok", "A turn may delegate 2 times.", "ok"]


@pytest.mark.parametrize("control", ["cancel", "reset"])
def test_cancel_reaches_a_grandchild_and_its_usage_still_adds_up(make_desk, control):
    began, noticed = threading.Event(), threading.Event()

    def work(ctx: ToolContext) -> None:
        began.set()
        until(lambda: ctx.cancelled)
        noticed.set()

    desk = make_desk(tools=[helper(helper(work))])
    desk.begin("delegate", **handed("delegate", **handed("work")))
    assert began.wait(30)
    desk.api.ok(f"/runs/{desk.run_id}/{control}", {})
    assert noticed.wait(30)
    (child,) = children(desk.api, desk.run_id)
    (grandchild,) = children(desk.api, child)
    assert [desk.api.settled(each)["state"] for each in (child, grandchild)] == ["cancelled"] * 2
    assert total_input(desk.api, desk.run_id) == 30


def test_run_token_limit_counts_a_childs_spending(make_desk):
    desk = make_desk(tools=[helper(whoami)], limits=Limits(turn_tokens=40))
    reply = desk.api.post(f"/runs/{desk.run_id}", {"text": order("delegate", **handed("whoami"))})
    assert "limit of 40 tokens" in reply.json()["error"]


@pytest.mark.parametrize("answered_at", [0, 1, 2])
def test_grandchilds_question_surfaces_and_survives_a_restart(make_desk, answered_at):
    settings = {"tools": [helper(helper())]}
    desk = make_desk(**settings)
    asking = handed("ask_human", question="Which floor?", options=["1", "2"])
    asked = desk.send("delegate", **handed("delegate", **asking))["suspend"]
    assert (asked["kind"], asked["prompt"], asked["options"]) == ("question", "Which floor?", ["1", "2"])
    desk.api.agent.stop()
    api = make_desk(**settings).api
    line = [desk.run_id, *children(api, desk.run_id)]
    line += children(api, line[1])
    api.answer(line[answered_at], "2")
    assert api.settled(desk.run_id)["response"] == "2"
    assert total_input(api, desk.run_id) == 60


def test_childs_approval_keeps_its_rules_in_the_parents_conversation(serve):
    paid = []

    @tool(approval=Approval(approvers=["token:ann", "token:boss"], allow_self=False))
    def pay(ctx: ToolContext, cents: int) -> None:
        paid.append((cents, ctx.principal.name, ctx.approved_by.name))

    api = serve(obey, tools=[helper(pay)], authenticator=by_header)
    ann, boss = api.as_user("ann"), api.as_user("boss")
    reply = ann.say(order("delegate", **handed("pay", cents=5)))
    run_id = reply["run_id"]
    assert (reply["suspend"]["tool"], reply["suspend"]["arguments"]) == ("pay", {"cents": 5})
    for caller in (ann, api.as_user("eve")):
        for target in (run_id, *children(ann, run_id)):
            assert (
                caller.post(f"/runs/{target}/respond", {"responses": [{"approved": True}]}).status_code == 403
            )
    assert boss.answer(run_id, approved=True)["response"] == "Done."
    run_id = ann.say(order("delegate", **handed("pay", cents=6)))["run_id"]
    assert boss.answer(run_id, "too much", approved=False)["response"] == "ERROR rejected: too much"
    assert paid == [(5, "token:ann", "token:boss")]


def test_childs_approval_expires(make_desk):
    desk = make_desk(tools=[helper(tool(whoami, approval=Approval(expires=0.01)))])
    desk.begin("delegate", **handed("whoami"))
    until(lambda: desk.api.run(desk.run_id)["state"] == "completed")
    assert "nobody approved it in time" in desk.api.run(desk.run_id)["response"]


def test_each_of_a_childs_questions_needs_its_own_answer(make_desk):
    both = [call("ask_human", question="First?"), call("ask_human", question="Second?")]
    desk = make_desk(tools=[helper(model=ScriptedModel(both, obey))])
    first = desk.send("delegate", agent="helper", task="x")["suspend"]
    second = desk.api.answer(desk.run_id, "one", turn_id=first["turn_id"])["suspend"]
    assert second["prompt"] == "Second?" and second["tool_call_id"] != first["tool_call_id"]
    stale = {"responses": [{"text": "one", "turn_id": first["turn_id"]}]}
    assert desk.api.post(f"/runs/{desk.run_id}/respond", stale).status_code == 409
    assert desk.api.answer(desk.run_id, "two")["response"] == "two"


def test_cancelling_either_end_withdraws_the_question(make_desk):
    desk = make_desk(tools=[helper()])
    desk.send("delegate", **handed("ask_human", question="Which?"))
    desk.api.ok(f"/runs/{desk.run_id}/cancel", {})
    desk.send("delegate", **handed("ask_human", question="Which?"))
    first, second = children(desk.api, desk.run_id)
    assert desk.api.run(first)["state"] == "cancelled"
    desk.api.ok(f"/runs/{second}/cancel", {})
    assert desk.api.settled(desk.run_id)["response"] == "ERROR The subagent was cancelled."


def test_steer_waits_for_the_childs_answer(serve):
    go = threading.Event()
    worker = helper(model=(model := ScriptedModel(go, "found it")))
    api = serve(call("delegate", agent="helper", task="x"), "Done.", tools=[worker])
    run_id = api.begin("go", address="a")
    until(lambda: model.prompts)
    api.begin("and hurry", address="a")
    go.set()
    assert api.settled(run_id)["response"] == "Done."
    assert api.history(run_id)[2:4] == [("tool", "found it"), ("user", "and hurry")]


@pytest.mark.parametrize("parent_has_it", [True, False])
def test_child_given_the_sandbox_has_a_workspace_of_its_own(make_desk, tmp_path, parent_has_it):
    (tmp_path / "agent/context").mkdir(parents=True)
    (tmp_path / "agent/context/seed").write_text("seed")
    sandbox = Sandbox(shell=False)
    tools = [helper(sandbox), helper(name="bare")]
    desk = make_desk(folder="agent", tools=tools, sandbox=sandbox if parent_has_it else None)
    assert desk("write_file", path="seed", content="parent's").startswith("Wrote") == parent_has_it
    assert desk("delegate", **handed("read_file", path="seed")) == "seed"
    assert "no tool named" in desk("delegate", agent="bare", task=order("list_files"))


def test_set_up_mistakes(make_agent):
    with pytest.raises(ConfigError, match="name 'a/b'"):
        helper(name="a/b")
    with pytest.raises(ConfigError, match="needs instructions"):
        Subagent("a", instructions=None)
    with pytest.raises(ConfigError, match="Two subagents"):
        make_agent(tools=[helper(), helper()])
    with pytest.raises(ConfigError, match="Two tools are named whoami"):
        make_agent(tools=[helper(whoami, whoami)])
