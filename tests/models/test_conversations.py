"""Whole conversations through an agent, against fakes that refuse an invalid history."""

import json
from typing import Annotated, Literal

import jsonschema
import pytest
from databases import stored_bytes
from fake_providers import KEY, Say, check_schema, error, stream
from pydantic import BaseModel, Field, TypeAdapter
from support import sample
from werkzeug import Response

from bonnie.models.formats.schemas import portable
from bonnie.models.providers import PROVIDERS
from bonnie.protocols import ToolSpec
from bonnie.values import Message, Usage

ADDS = Say("Adding.", [("add", '{"a": 2, "b": 3}'), ("add", '{"a": 4, "b": 5}')], thinking="Two sums.")
THINKERS = ["anthropic/a", "openai/b", "gemini/c", "deepseek/d", "openrouter/anthropic/e"]


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


@pytest.mark.parametrize("prefix", PROVIDERS)
def test_every_provider_holds_a_conversation_with_tools(prefix, provider, serve):
    fake = provider(f"{prefix}/some/model", ADDS, "5 and 9, né 🍵", "Bye.")
    api = serve(model=fake.model, tools=[add], instructions="Do sums.")
    run = api.say("Add them", context=["It is Friday."])
    assert run["response"] == "5 and 9, né 🍵"
    assert api.agent.attach(run["run_id"]).get().usage.counts()[:3] == [200, 14, 120]
    assert all(text in fake.last for text in ("Do sums.", "It is Friday.", '"5"', '"9"', "Adding."))
    assert api.ok(f"/runs/{run['run_id']}", {"text": "Thanks"})["response"] == "Bye."
    assert "né 🍵" in fake.last
    assert len(fake.refusals) == (prefix == "azure")  # a deployment is tried once with cache breakpoints


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_goes_back_to_its_source_after_a_restart_and_to_no_other(name, provider, make_agent):
    fake = provider(name, Say(calls=[("ask_human", '{"question": "Who?"}')], thinking="Ask them."))
    agent = make_agent(model=fake.model)
    question = agent.at("desk").send("Go").suspend
    agent.stop()
    agent = make_agent(model=fake.model)
    agent.at("desk").respond(question, "Me")
    assert fake.issued[0] in fake.last
    agent.stop()
    for other in (provider(f"{each}-2") for each in THINKERS):
        agent = make_agent(model=other.model)
        assert agent.at("desk").send("And now?").response == "Done."
        agent.stop()
        assert fake.issued[0] not in other.last
        assert other.refusals == []


def test_anthropic_thinking_is_sent_exactly_while_its_signature_holds(provider, make_agent):
    question = Say(calls=[("ask_human", '{"question": "Who?"}')], thinking="Ask.")
    fake = provider("anthropic/claude", ADDS, Say("One.", thinking="Hm."), ADDS, question, ADDS, "Two.")
    rules = ["Be brief."]
    desk = make_agent(model=fake.model, tools=[add], instructions=lambda run, who: rules[-1]).at("desk")
    desk.send("First", context=["Gone next turn."])
    waiting = desk.send("Second")
    rules.append("Be kind.")
    desk.respond(waiting.suspend, "Me")
    desk.compact()
    desk.send("Third")
    sent = [[at for at, each in enumerate(fake.issued) if each in json.dumps(body)] for body in fake.bodies]
    assert sent == [[], [0], [], [2], [], [4], [], []]
    assert fake.refusals == []


def test_anthropic_caches_what_the_next_turn_shares(provider, make_agent):
    fake = provider("anthropic/claude", "One.", "Two.")
    desk = make_agent(model=fake.model, instructions="Be brief.").at("desk")
    desk.send("First")
    assert desk.send("Second").usage == Usage(100, 7, 60, 30)
    body = fake.bodies[-1]
    blocks = [*body["system"], *(block for message in body["messages"] for block in message["content"])]
    assert [block["text"] for block in blocks if "cache_control" in block] == ["Be brief.", "One."]
    assert body["cache_control"] == {"type": "ephemeral"}


@pytest.mark.parametrize("name", ["openai/gpt", "gemini/flash", "openrouter/x"])
def test_reasoning_that_its_source_refuses_is_dropped_once(name, provider, make_agent):
    fake = provider(name, ADDS)
    desk = make_agent(model=fake.model, tools=[add]).at("desk")
    desk.send("Add")
    fake.issued.clear()
    assert desk.send("Again").response == "Done."
    assert len(fake.refusals) == 1


@pytest.mark.parametrize(
    "odd",
    [
        Say(),
        Say(" \n"),
        Say(thinking="Nothing to say."),
        Say(calls=[("add", '{"a": 2,')]),
        Say(calls=[("add", "[1]"), ("add", '{"a": NaN}'), ("add", ""), ("add", '{"a": "\\ud800"}')]),
        Say(calls=[("no.such tool", "{}"), ("", "{}")], thinking="Guess."),
        Say(calls=[("add", "{}"), ("add", "{}")], thinking="Twice.", call_id="functions.add:0"),
    ],
)
def test_an_odd_reply_leaves_a_valid_history(name, odd, provider, make_agent):
    fake = provider(name, odd)
    desk = make_agent(model=fake.model, tools=[add]).at("desk")
    desk.send("Go")
    assert desk.send("Again").response == "Done."
    assert fake.refusals == []


def test_the_history_is_valid_after_a_cancel_a_failure_and_the_loss_of_all_tools(name, provider, serve):
    asks = Say(calls=[("ask_human", '{"question": "Who?"}'), ("add", "{}")], thinking="Hm.")
    fake = provider(name, asks, error(403, "No."))
    api = serve(model=fake.model, tools=[add])
    run_id = api.say("Go")["run_id"]
    api.ok(f"/runs/{run_id}/cancel", {})
    assert api.post(f"/runs/{run_id}", {"text": "Fail"}).json()["code"] == "turn_failed"
    api.agent.stop()
    api = serve(model=fake.model, human_input=False)
    assert api.ok(f"/runs/{run_id}", {"text": "Again"})["response"] == "Done."
    assert "Who?" in fake.last
    assert fake.refusals == []


def test_an_overflow_is_compacted(name, provider, make_agent):
    fake = provider(name, Say("long " * 300, thinking="Hm."), "They spoke at length.", "Short.")
    desk = make_agent(model=fake.model).at("desk")
    desk.send("Talk")
    fake.context_bytes = len(json.dumps(fake.bodies[0])) + 1300
    assert desk.send("More").response == "Short."
    assert fake.refusals == [fake.overflow]
    assert "[summary] They spoke at length." in fake.last


def test_a_wrong_key_is_named_and_never_shown(name, provider, serve, tmp_path):
    api = serve(model=provider(name, api_key="sk-wrong-key-0042").model)
    failed = api.post("/runs", {"text": "Hi"})
    assert "the key was refused. Check " in failed.json()["error"]
    saved = stored_bytes(tmp_path / "journal")
    assert b"the key was refused" in saved
    assert b"sk-wrong" not in saved + failed.content


def test_reasoning_that_holds_a_credential_is_not_kept(provider, ask):
    assert ask(provider("anthropic/claude", Say("Hi", thinking=f"It is {KEY}")).model).message.opaque is None


def test_a_paused_reply_is_sent_back_and_continued(provider, ask):
    search = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
    paused = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 5}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Looking. "}},
        {"type": "content_block_start", "index": 1, "content_block": search},
        {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}},
        {"type": "message_stop"},
    ]
    fake = provider("anthropic/claude", stream(paused), "Found.")
    reply = ask(fake.model)
    assert (reply.message.text, reply.usage.input_tokens) == ("Looking. Found.", 105)
    assert fake.bodies[1]["messages"][-1]["content"] == [{"type": "text", "text": "Looking. "}, search]


def test_a_foreign_schema_is_made_portable(name, provider, ask):
    schema = {"anyOf": [{"properties": {"tags": {"type": "array"}}}, {"properties": {"items": {}}}]}
    fake = provider(name)
    ask(fake.model, tools=[ToolSpec("tag", "", schema)])
    assert '"properties": {"tags": {"type": "array", "items": {}}, "items": {}}' in fake.last


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("anthropic/a", "max_tokens"),
        ("openai/a", "max_output_tokens"),
        ("groq/a", "max_completion_tokens"),
        ("ollama/a", "max_tokens"),
    ],
)
def test_the_output_limit_has_each_providers_name(name, field, provider, ask):
    fake = provider(name, max_tokens=77)
    ask(fake.model)
    assert fake.bodies[0][field] == 77


def test_options_and_headers_are_passed_on(provider, ask, httpserver):
    fake = provider("openai/gpt", options={"reasoning": {"effort": "low"}}, headers={"X-Team": "tea"})
    ask(fake.model)
    assert fake.bodies[0]["reasoning"] == {"effort": "low"}
    assert httpserver.log[-1][0].headers["x-team"] == "tea"


class Get(BaseModel):
    op: Literal["get"]
    key: str


class Delete(BaseModel):
    op: Literal["delete"]
    keys: list[str]


def test_a_union_at_the_root_keeps_every_forms_arguments():
    for union in (Get | Delete, Annotated[Get | Delete, Field(discriminator="op")]):
        schema = portable(TypeAdapter(union).json_schema())
        check_schema(schema)
        assert (set(schema["properties"]), schema["required"]) == ({"op", "key", "keys"}, ["op"])
        for call in ({"op": "get", "key": "a"}, {"op": "delete", "keys": ["a"]}):
            jsonschema.validate(call, schema)
    node = {"properties": {"next": {"$ref": "#/$defs/node"}}, "anyOf": [{"$ref": "#/$defs/node"}]}
    assert list(portable({"$ref": "#/$defs/node", "$defs": {"node": node}})["properties"]) == ["next"]


def test_ollamas_reasoning_goes_back_with_its_call(provider, make_agent):
    fake = provider("ollama/qwen", ADDS)
    make_agent(model=fake.model, tools=[add]).at("desk").send("Add")
    assert '"reasoning": "Two sums."' in fake.last


def test_usage_counts_cache_writes_and_geminis_thinking(provider, ask):
    assert ask(provider("openai/a").model).usage == Usage(100, 7, 60, 30)
    usage = {"prompt_tokens": 20, "completion_tokens": 444, "total_tokens": 1036}
    events = [{"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage}, "[DONE]"]
    assert ask(provider("gemini/a", stream(events)).model).usage == Usage(20, 1016)


def test_a_message_is_encoded_once(name, provider, ask):
    model, message = provider(name).model, Message("user", "As saved")
    ask(model, message)
    (encoded,) = message.encoded.values()
    ask(model, message)
    assert [each is encoded for each in message.encoded.values()] == [True]


@pytest.mark.parametrize(("recording", "name"), [("anthropic", "anthropic/m"), ("openai", "llamacpp/m")])
def test_recordings_of_llama_cpp(recording, name, provider, ask):
    text, call = (sample(f"model/{recording}-{kind}.sse").read_bytes() for kind in ("text", "tool-call"))
    model = provider(name, *(Response(each, content_type="text/event-stream") for each in (text, call))).model
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith(b"data: {")]
    deltas = [(event.get("choices") or [event])[0].get("delta", {}) for event in events]
    said = "".join(delta.get("text") or delta.get("content") or "" for delta in deltas)
    assert said
    assert ask(model).message.text.partition("\n\n[The reply stops")[0] == said
    reply = ask(model)
    (made,) = reply.message.calls
    assert (made.name, json.loads(made.arguments)) == ("get_weather", {"city": "Paris"})
    assert reply.usage.counts()[:2] == [295, 31]
