import itertools
import logging
import sys
import threading
from contextlib import nullcontext
from datetime import date
from typing import Annotated, Literal

import pydantic
import pytest
from support import until

from bonnie import Limits, ToolContext, ToolError, tool
from bonnie.errors import ContextOverflow
from bonnie.runner.turn import compaction
from bonnie.testing import ScriptedModel, call, last_said
from bonnie.values import ToolCall


def result_of(prompt):
    last = prompt.messages[-1]
    return f"{'error' if last.is_error else 'ok'}: {last.text}"


class Parcel(pydantic.BaseModel):
    grams: int


def test_types_give_the_schema_and_the_values(serve):
    @tool(name="ship")
    def send_parcel(
        ctx: ToolContext,
        parcel: Parcel,
        on: Annotated[date, pydantic.Field(description="The day.")],
        schema: Literal["fast", "slow"] = "slow",
    ) -> dict:
        """Send a parcel."""
        return {"grams": parcel.grams, "year": on.year, "how": schema, "at": ctx.address, "on": ctx.channel}

    api = serve(
        call("ship", parcel={"grams": 5}, on="2027-01-02"), result_of, tools=[send_parcel], human_input=False
    )
    assert (
        api.say("go", address="a")["response"]
        == 'ok: {"grams":5,"year":2027,"how":"slow","at":"http/a","on":"http"}'
    )
    (spec,) = api.model.prompts[0].tools
    assert (spec.name, spec.description, spec.parameters["required"]) == (
        "ship",
        "Send a parcel.",
        ["parcel", "on"],
    )
    assert spec.parameters["properties"]["on"] == {
        "type": "string",
        "format": "date",
        "description": "The day.",
    }
    assert send_parcel(ToolContext(), Parcel(grams=1), date(2020, 1, 1))["year"] == 2020


def divide(a: int, b: int = 1) -> float:
    if a < 0:
        raise ToolError("Only positive numbers.")
    return a / b if a else sys.exit(3)


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("divide", '{"a": 6, "b": 0}', "error: ZeroDivisionError: division by zero"),
        ("divide", '{"a": -1}', "error: Only positive numbers."),
        ("divide", '{"a": 0}', "error: SystemExit: 3"),
        ("divide", "", "error: Bad arguments for divide: a: Field required"),
        ("divide", '{"a": "six"}', "error: Bad arguments for divide: a: Input should be a valid integer"),
        ("divide", '{"a": 1, "c": 2}', "error: Bad arguments for divide: c: Extra inputs"),
        ("divide", '{"a": ', "error: The arguments for divide are not valid JSON"),
        ("divide", "[" * 5000, "error: The arguments for divide are not valid JSON"),
        ("divide", "[1]", "error: The arguments for divide must be a JSON object."),
        ("multiply", "{}", "error: There is no tool named multiply."),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_go_back_to_the_model(serve, name, arguments, expected):
    api = serve(ToolCall("c1", name, arguments), result_of, tools=[divide])
    assert api.say("go")["response"].startswith(expected)


def test_long_result_is_cut_and_says_so(serve):
    def dump() -> str:
        return "start" + "é" * 100_000 + "end"

    api = serve(call("dump"), "ok", tools=[dump])
    api.say("go")
    text = api.model.prompts[1].messages[-1].text
    assert len(text.encode()) <= 32 * 1024
    assert (text[:5], text[-3:]) == ("start", "end")
    assert "Output cut: it had 200008 bytes" in text


def test_reused_and_unportable_call_ids_are_replaced(serve):
    steps = [ToolCall(call_id, "divide", '{"a": 1}') for call_id in ("c1", "c1", "functions.divide:0")]
    api = serve(steps[:2], steps[1:], "ok", tools=[divide])
    api.say("go")
    ids = [each.id for message in api.model.prompts[-1].messages for each in message.calls]
    assert ids[0] == "c1"
    assert len(set(ids)) == 4
    assert all(each.startswith("call_") for each in ids[1:])


def test_cancel_reaches_a_tool_keeps_its_result_and_skips_the_next(serve):
    entered = threading.Event()

    def watch(ctx: ToolContext) -> str:
        entered.set()
        until(lambda: ctx.cancelled)
        return "stopped early"

    api = serve([call("watch"), call("divide", a=1)], tools=[watch, divide])
    run_id = api.begin("go")
    entered.wait(30)
    api.ok(f"/runs/{run_id}/cancel", {})
    assert api.run(run_id)["state"] == "cancelled"
    api.settled(run_id)
    assert api.history(run_id)[-2:] == [
        ("tool", "stopped early"),
        ("tool", "Not run, because the turn was cancelled."),
    ]


def test_step_limit_fails_the_turn_and_the_run_goes_on(serve):
    script = lambda prompt: "ok" if last_said(prompt) == "stop" else call("divide", a=1)  # noqa: E731
    api = serve(script, tools=[divide], limits=Limits(steps=3))
    assert (
        api.post("/runs", {"text": "loop", "address": "a"}).json()["error"]
        == "The turn reached its limit of 3 steps."
    )
    assert len(api.model.prompts) == 3
    assert api.say("stop", address="a")["response"] == "ok"


def test_time_limit_frees_a_blocked_model_call(serve):
    api = serve(threading.Event(), limits=Limits(seconds=0.1))
    assert api.post("/runs", {"text": "go"}).json()["error"] == "The turn reached its limit of 0.1 seconds."


def test_concurrent_turns_are_bounded(serve):
    running, peak, barrier = set(), [], threading.Barrier(2)

    def meet(ctx: ToolContext) -> None:
        running.add(ctx.run_id)
        barrier.wait(30)
        peak.append(len(running))
        barrier.wait(30)
        running.remove(ctx.run_id)

    script = lambda prompt: "ok" if prompt.messages[-1].role == "tool" else call("meet")  # noqa: E731
    api = serve(script, tools=[meet], limits=Limits(turns=2))
    ids = [api.begin("go") for _ in range(6)]
    assert [api.settled(each)["response"] for each in ids] == ["ok"] * 6
    assert peak == [2] * 6


def test_one_tool_turn_costs_four_commits_and_logs_one_line(serve, monkeypatch, caplog):
    api = serve("warm", call("divide", a=1), "ok", tools=[divide])
    api.say("first")
    commits = []
    monkeypatch.setattr(
        "bonnie.store.backend.commit_observers", [lambda name: nullcontext(commits.append(name))]
    )
    caplog.set_level(logging.INFO, "bonnie")
    run_id = api.say("private words")["run_id"]
    assert len(commits) == 4
    (line,) = until(lambda: [each for each in caplog.messages if run_id in each])
    assert "channel=http state=completed steps=2 input_tokens=20" in line
    assert "private" not in caplog.text


def small_model(capacity, then=last_said):
    """Overflows past `capacity` characters, and summarises to a fixed text."""

    def script(prompt):
        if sum(len(message.text) for message in prompt.messages) > capacity:
            return ContextOverflow("The prompt is too long.")
        return "SUMMARY" if prompt.system == compaction.INSTRUCTIONS else then(prompt)

    return script


def test_compact_summarises_for_the_model_and_not_for_the_snapshot(serve):
    api = serve(small_model(10_000))
    run_id = api.say("remember the blue door", address="a")["run_id"]
    assert api.post(f"/runs/{run_id}/compact").status_code == 204
    assert "blue door" in api.model.prompts[-1].messages[0].text
    api.say("next", address="a")
    assert [each.text for each in api.model.prompts[-1].messages][::2] == ["[summary] SUMMARY", "next"]
    assert len(api.history(run_id)) == 4


def test_failed_compaction_loses_nothing(serve):
    api = serve("one", "", last_said)
    run_id = api.say("keep me", address="a")["run_id"]
    assert "empty summary" in api.post(f"/runs/{run_id}/compact").json()["error"]
    assert api.run(run_id)["state"] == "completed"
    api.say("next", address="a")
    assert api.model.prompts[-1].messages[0].text == "keep me"


def test_history_that_outgrows_the_model_is_compacted_unasked(serve):
    api = serve(small_model(3000))
    for n in range(6):
        run = api.say(text := str(n) * 900, address="a")
        assert run["response"] == text
    with api.stream(run["run_id"]) as events:
        assert next(each for each in events if each["type"] == "compaction")["data"]["Summary"] == "SUMMARY"


def test_one_long_turn_is_compacted_between_its_steps(serve):
    pages = itertools.count()

    def read() -> str:
        return "p" * 1500

    api = serve(small_model(2500, lambda prompt: call("read") if next(pages) < 5 else "done"), tools=[read])
    assert api.say("read it all", context=["in French"])["response"] == "done"
    assert "[context] in French" in [each.text for each in api.model.prompts[-1].messages]


def test_message_too_long_by_itself_fails_once_and_the_run_goes_on(serve):
    api = serve(small_model(3000))
    assert (
        api.post("/runs", {"text": "x" * 9000, "address": "a"}).json()["error"] == "The prompt is too long."
    )
    assert api.say("short", address="a")["response"] == "short"


def test_known_context_size_is_never_overrun(serve):
    api = serve(model=ScriptedModel(small_model(10**6), context_tokens=500))
    api.say("a" * 100, address="a")
    api.say("b" * 1700, address="a")
    assert api.model.prompts[-1].messages[0].text == "[summary] SUMMARY"
