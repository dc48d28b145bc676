"""Nothing in a conversation's own history, tools or settings makes every later turn fail."""

import json

import pytest
from fake_providers import PNG, Say, error, stream

from bonnie import File, tool
from bonnie.errors import ModelError, TurnFailed
from bonnie.protocols import ToolSpec

SILENCE = stream([{"choices": [{"delta": {}, "finish_reason": "stop"}]}, "[DONE]"])


def photograph() -> File:
    """Take a picture."""
    return File("dot.png", "image/png", PNG)


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("anthropic/a", error(400, "Zu viele Wörter.")),
        ("openai/a", error(413, "")),
        ("openai/a", error(429, "Request too large for gpt on tokens per min (TPM)")),
        ("compatible/a", error(422, "Input validation error")),
        ("compatible/a", SILENCE),
    ],
)
def test_an_overflow_in_unknown_words_is_compacted(name, refusal, provider, make_agent):
    fake = provider(name, "word " * 3000)
    desk = make_agent(model=fake.model).at("desk")
    desk.send("Talk")
    fake.rule = lambda body: len(json.dumps(body)) > 7000 and refusal  # the summary's request is over it too
    assert desk.send("More").response == "Done."
    assert "[summary] Done." in fake.last
    refused = len(fake.refusals)
    assert desk.send("And more").response == "Done."
    assert len(fake.refusals) == refused


def test_a_refusal_that_is_not_the_historys_fault_costs_none_of_it(name, provider, make_agent):
    fake = provider(name, "word " * 3000)
    desk = make_agent(model=fake.model).at("desk")
    desk.send("Talk")
    fake.rule = lambda body: error(400, "This model takes no tools.")
    with pytest.raises(TurnFailed, match="takes no tools"):
        desk.send("More")
    assert len(fake.refusals) == 3
    fake.rule = lambda body: None
    desk.send("Again")
    assert "word " * 3000 in fake.last


@pytest.mark.parametrize("name", ["vllm/mistral-small", "compatible/mistral-large"])
def test_mistral_gets_no_user_message_after_a_result(name, provider, make_agent):
    fake = provider(name, Say(calls=[("photograph", "{}")]), error(403, "No."))
    desk = make_agent(model=fake.model, tools=[photograph]).at("desk")
    with pytest.raises(TurnFailed, match="HTTP 403"):
        desk.send("Look")
    assert desk.send("Again").response == "Done."
    assert fake.refusals == []


@pytest.mark.parametrize(
    ("status", "complaint", "is_kept"),
    [(500, "Jinja Exception: Conversation roles must alternate", True), (400, "Nein.", False)],
)
def test_an_order_of_roles_that_any_server_refuses_is_mended(
    status, complaint, is_kept, provider, make_agent
):
    def rule(body):
        roles = " ".join(message["role"] for message in body["messages"])
        return "tool user" in roles and error(status, complaint)

    fake = provider("compatible/ours", Say(calls=[("nothing", "{}")]), error(403, "No."))
    fake.rule = rule
    desk = make_agent(model=fake.model).at("desk")
    with pytest.raises(TurnFailed, match="HTTP 403"):
        desk.send("Look")
    assert desk.send("Again").response == "Done."
    assert ("[summary]" not in fake.last) == is_kept


def test_a_message_that_a_filter_refuses_fails_only_its_own_turn(name, provider, make_agent):
    fake = provider(name, "Hello.")
    fake.rule = lambda body: (
        "rude word" in json.dumps(body) and error(400, "Filtered.", code="content_filter")
    )
    agent = make_agent(model=fake.model)
    agent.at("desk").send("I am Ada")
    with pytest.raises(TurnFailed, match="Filtered"):
        agent.at("desk").send("A rude word")
    assert agent.at("desk").send("Sorry").response == "Done."
    agent.stop()
    assert make_agent(model=fake.model).at("desk").send("Who am I?").response == "Done."
    assert all(text in fake.last for text in ("I am Ada", "the provider refused it", "Sorry"))


def test_a_refused_schema_is_found_named_and_given_in_words(provider, ask, caplog):
    def spec(name, argument):
        return ToolSpec(name, "", {"type": "object", "properties": {argument: {"type": "integer"}}})

    tools = [spec("a", "x"), spec("b", "x"), spec("listing", "$top"), spec("d", "x"), spec("e", "x")]
    fake = provider("anthropic/claude")
    model = ask.resolve(fake.model)
    assert ask(model, tools=tools).message.text == "Done."
    sent = fake.bodies[-1]["tools"]
    assert [bool(tool["input_schema"]["properties"]) for tool in sent] == [True, True, False, True, True]
    assert '"$top"' in sent[2]["description"]
    assert "refuses the schema of listing," in caplog.text
    fake.refusals.clear()
    ask(model, tools=tools)
    assert fake.refusals == []


@pytest.mark.parametrize(
    ("name", "field", "refusal"),
    [
        (
            "azure/a",
            "include",
            error(400, "Encrypted content is not supported with this model.", param="include"),
        ),
        ("azure/recent", "prompt_cache_breakpoint", error(400, "Unknown parameter: prompt_cache_breakpoint")),
        ("compatible/a", "stream_options", error(422, "stream_options: Extra inputs are not permitted")),
        ("anthropic/a", "cache_control", error(400, "cache_control: Extra inputs are not permitted")),
    ],
)
def test_an_optional_field_that_a_server_refuses_is_left_out(name, field, refusal, provider, ask):
    fake = provider(name)
    fake.rule = lambda body: f'"{field}"' in json.dumps(body) and refusal
    model = ask.resolve(fake.model)
    assert ask(model).message.text == "Done."
    assert fake.refusals
    fake.refusals.clear()
    assert (ask(model).message.text, fake.refusals) == ("Done.", [])
    fake.rule = lambda body: refusal
    with pytest.raises(ModelError, match="HTTP 4"):
        ask(model)


def test_a_passage_that_a_filter_refuses_is_left_out_of_the_summary(provider, make_agent):
    fake = provider("openai/a", "Hello. " * 300, "Fine. " * 300)
    desk = make_agent(model=fake.model).at("desk")
    desk.send("I am Ada")
    desk.send("A rude word")
    desk.send("Last words")
    fake.rule = lambda body: "rude" in json.dumps(body) and error(400, "Filtered.", code="content_filter")
    fake.bodies.clear()
    desk.compact()
    assert all(text in json.dumps(fake.bodies) for text in ("I am Ada", "Last words"))
    assert desk.send("More").response == "Done."


def test_a_reply_that_the_filter_refuses_to_read_again_is_summarised_away(name, provider, make_agent):
    fake = provider(name, "Fine. " * 200 + "A rude word.")
    fake.rule = lambda body: "rude" in json.dumps(body) and error(400, "Filtered.", code="content_filter")
    desk = make_agent(model=fake.model).at("desk")
    desk.send("Talk")
    assert desk.send("More").response == "Done."
    assert "[summary]" in fake.last


def test_a_tools_name_may_begin_with_a_digit_on_gemini(provider, make_agent):
    fake = provider("gemini/a", Say(calls=[("_2fa_468975", "{}")]), Say("Done."))
    agent = make_agent(model=fake.model, tools=[tool(lambda: "Code sent.", name="2fa")])
    assert agent.at("desk").send("Send a code").response == "Done."
    assert "Code sent." in fake.last
