"""Both protocols' routes, under requests that are almost right. `make fuzz` tries many more."""

import copy
import json
from itertools import count
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from webchat_support import BODIES, HIDDEN, TOOLS, customer, events_of, script

from bonnie import WebChat

ADA = {"Authorization": "Bearer ada"}
WORDS = [
    "",
    " ",
    "user",
    "assistant",
    "text",
    "file",
    "data",
    "url",
    "resolved",
    "cancelled",
    "approval-responded",
    "..",
    "a/b",
    "\0",
    "\ud800",
    "data:;base64,",
    "data:a;base64,é",
    "refund",
    "ask",
    "book",
]
texts = st.sampled_from(WORDS) | st.text(max_size=20)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def full_body(protocol, chat, question_id, with_message):
    """A right request that uses every field which is read."""
    body = BODIES[protocol]("Hello", chat, "m2")
    [message] = body["messages"]
    if protocol == "ai-sdk":
        message["parts"].append(
            {"type": "file", "filename": "a", "mediaType": "text/plain", "url": "data:text/plain;base64,aGk="}
        )
        part = {
            "type": "tool-book",
            "state": "approval-responded",
            "approval": {"id": question_id, "approved": True, "reason": "Fine"},
        }
        return body | {
            "messages": [{"id": "a", "role": "assistant", "parts": [part]}, message][: 1 + with_message]
        }
    source = {"type": "data", "value": "aGk=", "mimeType": "text/plain"}
    message["content"] = [
        {"type": "text", "text": "Hello"},
        {"type": "document", "source": source, "metadata": {"filename": "a"}},
    ]
    resume = [
        {"interruptId": question_id, "status": "resolved", "payload": {"approved": True, "text": "Fine"}}
    ]
    return body | {"messages": [message][:with_message], "resume": resume}


def places(value):
    for key in list(
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


@pytest.mark.slow
@pytest.mark.hypothesis
@pytest.mark.parametrize("protocol", BODIES)
def test_a_request_is_refused_clearly_or_answered_whole(make_agent, protocol):
    agent = make_agent(script, tools=TOOLS, channels=[WebChat(authenticator=customer, show_tools=["book"])])
    client, numbers = agent.create_app().test_client(), count()

    def post(body):
        with client.post(
            f"/chat/{protocol}", data=json.dumps(body), headers=ADA, content_type="application/json"
        ) as response:
            return response.status_code, response.get_data()

    @settings(suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(["Hello", "ask", "book", "refund"]), st.booleans(), st.data())
    def check(opening, with_message, data):
        chat = f"c{next(numbers)}"
        post(BODIES[protocol](opening, chat, "m1"))
        question = client.get(f"/chat/conversations/{chat}", headers=ADA).json["question"] or {"id": "none"}
        body = full_body(protocol, chat, question["id"], with_message)
        for _ in range(data.draw(st.integers(0, 2))):
            holder, key = data.draw(st.sampled_from(list(places(body))))
            if data.draw(st.integers(0, 3)):
                holder[key] = copy.deepcopy(data.draw(texts | values))
            else:
                del holder[key]
        status, sent = post(body)
        assert not [word for word in HIDDEN if word.encode() in sent]
        if status == 200:
            last = list(events_of(sent.splitlines()))[-1]
            assert last["type"] in ("finish", "RUN_FINISHED") or "no longer open" in last.get("message", "")
        else:
            assert status in (400, 409, 413) and set(json.loads(sent)) == {"error", "code"}
        for name in ("ai-sdk", "ag-ui", "box"):
            assert client.get(f"/chat/conversations/{chat}?format={name}", headers=ADA).status_code == 200

    check()


@pytest.mark.slow
@pytest.mark.hypothesis
def test_no_path_or_header_breaks_a_route(make_agent):
    client = (
        make_agent(script, channels=[WebChat(visitors=True, origins=["https://shop.example"])])
        .create_app()
        .test_client()
    )
    routes = [
        "ai-sdk/{}/stream",
        "conversations/{}",
        "conversations/{}/box",
        "conversations/c/files/{}",
        "conversations/{}/stop",
    ]
    names = [
        "Origin",
        "Cookie",
        "Bonnie-Visitor",
        "Sec-Fetch-Site",
        "Access-Control-Request-Headers",
        "Authorization",
    ]
    header = st.text(st.characters(min_codepoint=32, max_codepoint=255), max_size=50) | st.just(
        "https://shop.example"
    )

    @given(
        st.sampled_from(routes),
        st.binary(min_size=1, max_size=9),
        st.sampled_from(["GET", "POST", "OPTIONS"]),
        st.dictionaries(st.sampled_from(names), header),
    )
    def check(route, piece, method, headers):
        with client.open(
            f"/chat/{route.format(quote(piece, safe=''))}", method=method, headers=headers, json={}
        ) as response:
            assert response.status_code < 500

    check()
