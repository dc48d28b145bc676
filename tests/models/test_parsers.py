"""Properties of the stream parsers: however the bytes are split, nothing is lost and nothing crashes."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import pytest
from fake_providers import PNG, Say, fake_for, sse
from hypothesis import given
from hypothesis import strategies as st

from bonnie import File, Model
from bonnie.models import errors, remote
from bonnie.models.errors import ProviderError
from bonnie.models.formats import media
from bonnie.models.providers import settle
from bonnie.models.sse import SseParser
from bonnie.protocols import Prompt, ToolSpec
from bonnie.values import Message, ToolCall

NAMES = st.sampled_from(["anthropic/a", "openai/a", "gemini/a", "openrouter/a", "deepseek/a"])
CUTS = st.lists(st.integers(0, 10_000))
CALLS = st.lists(st.tuples(st.just("add"), st.text().map(lambda text: json.dumps({"a": text}))), max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


def split(data, cuts):
    places = sorted(cut % (len(data) + 1) for cut in cuts)
    return [data[start:end] for start, end in pairwise([0, *places, len(data)])]


def endpoint(name):
    return settle(Model(name, api_key="key", base_url="http://127.0.0.1:1"))


def adapter_for(name):
    return remote._ADAPTERS[endpoint(name).traits.api](endpoint(name))


def events_of(name, say):
    fake = object.__new__(fake_for(name))
    fake.name, fake.provider, fake.issued = name, name.partition("/")[0], []
    return list(fake.events(say, {"messages": []}))


def read(name, reads):
    """The message, or None if the stream did not end, and the deltas for each read."""
    deltas, events = [], SseParser()
    _, parser = adapter_for(name).begin(
        Prompt("", [Message("user", "Hi")]), lambda *each: deltas.append(each)
    )
    has_ended = any(parser.take(events.feed(data)) for data in reads)
    has_ended = has_ended or parser.take([], is_last=True)
    return parser.reply(name).message if has_ended else None, deltas


@given(
    NAMES,
    st.text().filter(str.strip),
    CALLS,
    st.text(),
    CUTS,
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
)
def test_a_reply_survives_any_splitting(name, text, calls, thinking, cuts, newline, has_mark):
    data = sse(events_of(name, Say(text, calls, thinking))).replace(b"\n\n", b"\n: ping\nid: 1\n\n")
    reads = split(b"\xef\xbb\xbf" * has_mark + data.replace(b"\n", newline), cuts)
    message, deltas = read(name, reads)
    assert (message.text, message.reasoning) == (text, thinking)
    assert [(call.name, call.arguments) for call in message.calls] == calls
    texts = [delta for kind, delta in deltas if kind == "text"]
    assert "".join(texts) == text
    assert len(texts) <= len(reads)


@given(NAMES, st.integers(0))
def test_no_part_of_a_stream_is_an_answer(name, cut):
    events = events_of(name, Say("Pay it.", [("pay", "{}")]))
    data = sse(events[: len(events) - fake_for(name).closing_events + 1]).rstrip()
    with suppress(ProviderError):
        assert read(name, [data[: cut % len(data)], b"\n\n"])[0] is None


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@given(NAMES, st.lists(st.tuples(st.integers(0), JSON), min_size=1, max_size=3))
def test_a_misshapen_event_is_a_failure_or_a_reply_that_can_be_sent_back(name, changes):
    events = events_of(name, Say("Hi", [("add", "{}")], "Hm"))
    for at, value in changes:
        places = list(places_in(events))
        holder, key = places[at % len(places)]
        holder[key] = value
    with suppress(ProviderError):
        if message := read(name, [sse(events)])[0]:
            json.loads(adapter_for(name).begin(Prompt("", [Message("user", "Hi"), message]), print)[0])


@given(st.integers(100, 599), st.text(), st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_error_has_a_short_cause(status, wait, body):
    failure = errors.from_response(status, {"retry-after": wait}, body)
    assert str(failure).startswith(f"HTTP {status}")
    assert len(str(failure)) <= errors.MAX_CAUSE_CHARS
    assert failure.wait is None or failure.wait >= 0


@given(st.text(), st.text(), st.binary())
def test_any_file_is_named_to_the_model(filename, media_type, data):
    text, _ = media.split(Message("user", files=[File(filename, media_type, data)]), endpoint("openai/a"))
    assert text.startswith("[attachment] ")


def chat_reply(*deltas):
    data = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    return read("vllm/a", [f"{data}data: [DONE]\n\n".encode()])[0]


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **fields}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            fragment("[", "a", index=0),
            fragment("[", "b", index=1),
            fragment("1]", index=0),
            fragment("2]", index=1),
        ],
        [fragment("[1]", "a", index=0, id="x"), fragment("[", "b", index=0, id="y"), fragment("2]", index=0)],
        [fragment("[", "a", id="x"), fragment("1]", "a", id="x"), fragment("[", "b", id="y"), fragment("2]")],
        [fragment("[1]", "a", index=0, id=""), fragment("[2]", "b", index=0, id="")],
        [
            fragment("[", "a", id="w"),
            fragment("1]", id="x"),
            fragment("[", "b", id="y"),
            fragment("2]", "b", id="z"),
        ],
        [fragment("[1]", "a", index=0), fragment("", "a", index=0), fragment("[2]", "b", index=1)],
    ],
    ids=["interleaved", "index reused", "no index", "no ID", "changing ID", "name repeated at the end"],
)
def test_parallel_calls_are_told_apart(deltas):
    assert [(call.name, call.arguments) for call in chat_reply(*deltas).calls] == [("a", "[1]"), ("b", "[2]")]


def test_one_tool_called_twice_without_ids_is_two_calls():
    whole = [fragment(text, "a", index=0, id="") for text in ("[1]", "[2]")]
    in_pieces = [whole[0], fragment("", "a", index=0, id=""), fragment("[2]", index=0)]
    for deltas in (whole, in_pieces):
        assert [call.arguments for call in chat_reply(*deltas).calls] == ["[1]", "[2]"]


@given(NAMES, CUTS, st.sampled_from(["<think>Hm <b>.</think>", "\n[THINK]Hm <b>.[/THINK]\n\n"]))
def test_reasoning_in_tags_is_not_the_reply(name, cuts, thought):
    with mock.patch("fake_providers.pieces", lambda text: split(text, cuts)):
        events = events_of(name, Say(f"{thought}Write <think> first."))
    message, deltas = read(name, [sse([event]) for event in events])
    assert (message.reasoning, message.text) == ("Hm <b>.", "Write <think> first.")
    assert "".join(delta for kind, delta in deltas if kind == "text") == message.text


@pytest.mark.parametrize("text", ["<", "<thin", "<table>", " [1] says", "  indented"])
def test_text_that_only_begins_like_a_tag_is_kept(text):
    assert chat_reply(*({"content": letter} for letter in text)).text == text


def test_content_may_be_a_list_of_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    parts = [{"type": "text", "text": "Yes"}, {"type": "reference", "reference_ids": [1]}]
    message = chat_reply({"content": [thinking]}, {"content": parts}, {"content": "."})
    assert (message.reasoning, message.text) == ("Hm.", "Yes.")


def test_a_refusal_is_text_and_runs_no_call():
    message = chat_reply(fragment("{}", "pay", id="x"), {"refusal": "I will not."})
    assert (message.text, message.calls) == ("I will not.", [])


def test_a_character_split_between_deltas_is_whole():
    assert chat_reply({"content": "\ud83c"}, {"content": "\udf75"}).text == "🍵"


EDITS = st.sampled_from(["say", "context", "reply", "empty", "call", "picture", "forget", "drop tools"])


@given(NAMES, st.lists(EDITS, min_size=10))
def test_saved_encodings_never_change_a_request(name, edits):
    def body(messages):
        return wire.begin(Prompt("", [*messages, Message("user", "Go")], tools), print)[0]

    wire, history, tools = adapter_for(name), [], [ToolSpec("add", "", {})]
    for seq, edit in enumerate(edits, 1):
        if edit in ("say", "context"):
            history.append(Message("user", f"{edit} {seq}", seq=seq * (edit == "say")))
        elif edit in ("reply", "empty"):
            history.append(Message("assistant", f"Reply {seq}" * (edit == "reply"), seq=seq))
        elif edit in ("call", "picture"):
            files = [File("dot.png", "image/png", PNG)] * (edit == "picture")
            history.append(Message("assistant", calls=[ToolCall(f"c{seq}", "add", "{}")], seq=seq))
            history.append(Message("tool", "5", call_id=f"c{seq}", files=files, seq=seq))
        elif edit == "forget":
            history[:1] = [Message("user", f"Summary {seq}", seq=seq)]
        else:
            tools = []
        assert json.loads(body(history)) == json.loads(body(replace(each, encoded={}) for each in history))
