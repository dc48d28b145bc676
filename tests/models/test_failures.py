"""Retries, fallbacks, and replies that must not count as answers."""

import time
from email.utils import formatdate

import pytest
from fake_providers import KEY, Say, error, stream
from werkzeug import Response

from bonnie.errors import ContextOverflow, ModelError, ModelUnavailable
from bonnie.models import remote
from bonnie.values import Message


@pytest.mark.parametrize(
    "fault",
    [
        *(error(status, "Later.") for status in (408, 409, 429, 500, 503, 529)),
        error(400, "Later.", {"x-should-retry": "true"}),
        Response("<html><img src=image.png>Bad gateway", 502),
        Say("Half an ans", [("pay", "{}")], ending="cut"),
        stream([{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}]),
        stream(["{not json"]),
        stream(["[DONE]"]),
    ],
)
def test_a_passing_fault_is_retried(name, fault, provider, ask):
    reply = ask(provider(name, fault, "Whole.").model)
    assert (reply.message.text, reply.message.calls) == ("Whole.", [])
    after_retry = ask.progress[[kind for kind, _ in ask.progress].index("retry") + 1 :]
    assert "".join(text for _, text in after_retry) == "Whole."


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (error(404, "The model gpt does not exist."), "HTTP 404: The model gpt does not exist"),
        (error(403, f"{KEY} may not."), r"\[redacted\] may not"),
        (error(429, "Pay up.", type="insufficient_quota"), "Pay up"),
        (error(429, "Pay up.", code="project_spend_limit_exceeded"), "Pay up"),
        (error(429, "Pay up.", details={"error_code": "enforced_spend_limit_reached"}), "Pay up"),
        (error(429, "Request too large for gpt"), "Request too large"),
        (error(429, "Tomorrow.", {"Retry-After": "121"}), "Tomorrow"),
        (error(500, "Never.", {"x-should-retry": "false"}), "Never"),
        (Response('[{"error": {"message": "In an array."}}]', 400), "HTTP 400: In an array"),
        (Response("", 307, {"Location": "/elsewhere"}), "HTTP 307"),
        (Response("<html>Sign in</html>", content_type="text/html"), "HTTP 200: <html>Sign in"),
        (stream([{"type": "error", "error": {"type": "invalid_request_error", "message": "Bad."}}]), "Bad"),
        (Say("Paying.", [("pay", '{"cents": 1')], ending="limit"), "output limit"),
        (Say(thinking="On and on", ending="limit"), "output limit"),
        (Say("Well", [("pay", "{}")], ending="filter"), "withheld"),
    ],
)
def test_a_lasting_fault_fails_at_once(name, fault, cause, provider, ask):
    fake = provider(name, fault)
    with pytest.raises(ModelError, match=f"^{name}: .*{cause}"):
        ask(fake.model)
    assert len(fake.bodies) == 1


def test_text_that_reaches_the_output_limit_says_so(name, provider, ask):
    text = ask(provider(name, Say("It began", ending="limit")).model).message.text
    assert text == "It began\n\n[The reply stops here: it reached the model's output limit.]"


def test_a_stream_that_is_always_cut_off_is_a_failure(name, provider, ask):
    fake = provider(name, *[Say("Half", ending="cut")] * 9)
    with pytest.raises(ModelError, match="cut off"):
        ask(fake.model)
    assert len(fake.bodies) == 3


def test_the_wait_is_the_providers_or_else_doubles(provider, ask, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0.5)
    waits = []
    ask.stop.sleep = waits.append
    asked = [
        {"retry-after-ms": "250", "Retry-After": "9"},
        {"Retry-After": "1.5"},
        {"Retry-After": formatdate(time.time() + 29, usegmt=True)},
        {"Retry-After": "soon"},
        {},
        {},
    ]
    ask(provider("openai/gpt", *(error(429, "Slow down.", each) for each in asked), retries=6).model)
    bounds = [(0.25, 0.25), (1.5, 1.5), (9, 29), (3, 4), (6, 8), (6, 8)]
    assert all(least <= wait <= most for wait, (least, most) in zip(waits, bounds, strict=True)), waits


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("anthropic/a", error(400, "input length and `max_tokens` exceed context limit")),
        ("llamacpp/a", error(400, "the request exceeds the available context size")),
        ("gemini/a", error(400, "The input token count exceeds the maximum number of tokens allowed")),
        ("openrouter/a", stream([{"error": {"code": 400, "message": "Maximum context length is 8"}}])),
        ("openai/a", stream([{"type": "error", "code": "context_length_exceeded", "message": "Long."}])),
        (
            "openai/a",
            stream([{"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}]),
        ),
        (
            "anthropic/a",
            stream(
                [
                    {"type": "message_delta", "delta": {"stop_reason": "model_context_window_exceeded"}},
                    {"type": "message_stop"},
                ]
            ),
        ),
    ],
)
def test_an_overflow_is_told_apart_and_tries_no_fallback(name, fault, provider, ask):
    with pytest.raises(ContextOverflow):
        ask([provider(name, fault).model, "demo"])


def test_fallbacks_are_tried_in_order(provider, ask):
    first = provider("anthropic/a", *[error(529, "Overloaded")] * 3, "First.")
    second = provider("openai/b", error(404, "Gone."))
    models = [first.model, second.model, provider("groq/c", "Third.").model]
    reply = ask(models)
    assert (reply.message.text, reply.model) == ("Third.", "groq/c")
    assert ask(models).message.text == "First."


def test_when_all_models_fail_each_cause_is_given(provider, ask):
    models = [provider(name, error(404, "Gone.")).model for name in ("anthropic/a", "openai/b")]
    with pytest.raises(ModelError, match=r"anthropic/a: HTTP 404: Gone\. Then openai/b: HTTP 404"):
        ask(models)


def test_a_small_fallback_asks_for_compaction_and_is_not_sent_too_much(provider, ask):
    small = provider("ollama/b")
    with pytest.raises(ContextOverflow):
        ask([provider("openai/a", error(404, "Gone.")).model, small.model], Message("user", "word " * 9000))
    assert small.bodies == []


@pytest.mark.parametrize(
    ("faults", "retry_after"),
    [
        ([error(503, "Down.")], 0),
        ([error(429, "Later.", {"Retry-After": "600"})], 600),
        ([error(429, "Later.", {"Retry-After": "inf"})], 24 * 3600),
        ([error(401, "No."), error(429, "Later.", {"Retry-After": "600"}), error(400, "Bad.")], 600),
        ([error(429, "Later.", {"Retry-After": "600"}), error(429, "Later.", {"Retry-After": "60"})], 60),
        ([error(401, "No.")], None),
        ([error(400, "Bad."), error(429, "Pay up.", type="insufficient_quota")], None),
    ],
)
def test_an_outage_is_told_apart_from_a_lasting_fault(faults, retry_after, provider, ask):
    fakes = [provider("openai/a", *[fault] * 3) for fault in faults]
    with pytest.raises(ModelError) as raised:
        ask([fake.model for fake in fakes])
    assert type(raised.value) is (ModelError if retry_after is None else ModelUnavailable)
    assert (raised.value.code, getattr(raised.value, "retry_after", None)) == ("model_failed", retry_after)
    assert {len(fake.bodies) for fake in fakes} == {3 if retry_after == 0 else 1}


def test_a_probe_makes_one_request_to_each_model(provider, ask):
    fakes = [provider(name, error(503, "Down.")) for name in ("anthropic/a", "openai/b")]
    with pytest.raises(ModelUnavailable):
        ask([fake.model for fake in fakes], is_probe=True)
    assert [len(fake.bodies) for fake in fakes] == [1, 1]
