"""The agent's end of the run API, spoken to in raw frames with plain nats-py."""

import base64
import json
import os
import queue
import threading

import pytest
from broker_support import as_bytes
from flask import Flask, current_app
from support import until

from bonnie import ConfigError, NatsApi, Principal, Schedule, allow_anonymous, bearer_token
from bonnie.protocols import Reply
from bonnie.values import Message

TOKEN = "an-operator-token"
AUTHORIZED = {"Authorization": [f"Bearer {TOKEN}"]}


class Exchange:
    """One request. A field whose name is taken, such as the whole `path`, ends in an underscore."""

    def __init__(self, plain, path="/info", json_body=None, *, raw=None, inbox=None, **fields):
        self.plain, self.controls = plain, 0
        self.inbox = inbox or f"_INBOX.bonnieapi.{os.urandom(16).hex()}"
        self.request = {
            "version": 1,
            "request_id": os.urandom(16).hex(),
            "method": "GET" if json_body is None else "POST",
            "path": f"/bonnie/v1{path}",
            "headers": AUTHORIZED,
            "secret": os.urandom(32).hex(),
        }
        if json_body is not None:
            self.request["body"] = base64.b64encode(as_bytes(json_body)).decode()
        self.request |= {name.removesuffix("_"): value for name, value in fields.items()}
        self.id = self.request["request_id"]
        self.heard = plain.listen(self.inbox)
        plain.publish("api", self.request if raw is None else raw, reply=self.inbox)

    def control(self, kind, **fields):
        self.controls += 1
        names = {"version": 1, "request_id": self.id, "inbox": self.inbox, "secret": self.request["secret"]}
        self.plain.publish("api.control", names | {"sequence": self.controls, "kind": kind} | fields)

    def take_bytes(self):
        return self.heard.get(timeout=30).data

    def take(self):
        return json.loads(self.take_bytes())

    def frames(self, *, acks=True):
        frames = [self.take()]
        while frames[-1]["kind"] not in ("end", "error"):
            if acks:
                self.control("ack", **{"ack": frames[-1]["sequence"]} if frames[-1]["sequence"] else {})
            frames.append(self.take())
        assert [frame["sequence"] for frame in frames] == list(
            range(frames[0]["sequence"], frames[-1]["sequence"] + 1)
        )
        return frames

    def reply(self):
        frames = self.frames()
        assert frames[-1]["kind"] == "end", frames[-1]
        (head,) = [frame for frame in frames if frame["kind"] == "headers"]
        body = b"".join(base64.b64decode(frame.get("data", "")) for frame in frames)
        return head["status"], body and json.loads(body), head.get("headers", {})

    def is_silent(self):
        """Nothing has come by the time that a later request is answered."""
        Exchange(self.plain, "/health").frames()
        return self.heard.empty()


@pytest.fixture
def start(broker, make_agent):
    def make(*script, agent_options=(), **options):
        options.setdefault("authenticator", bearer_token(TOKEN))
        channel = NatsApi(subject="api", url=broker.url, **options)
        agent = make_agent(*script, channels=[channel], **dict(agent_options))
        agent.start()
        broker.wait_for("api")
        return agent

    return make


def new_run(plain):
    return Exchange(plain, "/addresses/desk", method="POST").reply()[1]["run_id"]


def test_frames_are_the_contracts_to_the_byte(start, plain):
    start()
    exchange = Exchange(plain, "/health", headers=None)
    begins = b'{"version":1,"request_id":"%s","sequence":' % exchange.id.encode()
    health = base64.b64encode(b'{"ok":true,"status":"ready"}\n')
    assert [exchange.take_bytes().removeprefix(begins) for _ in range(3)] == [
        b'0,"kind":"headers","status":200,"headers":{"Cache-Control":["no-store"],'
        b'"Content-Type":["application/json"]},"lease_ms":30000,"renew_ms":10000,"window":8}',
        b'1,"kind":"data","data":"%s"}' % health,
        b'2,"kind":"end"}',
    ]


def test_a_turn_runs_in_the_channels_own_namespace(start, plain):
    agent = start("Hello.")
    status, run, _ = Exchange(plain, "/runs", {"text": "hi", "address": "/a/b"}).reply()
    assert (status, run["response"]) == (200, "Hello.")
    assert Exchange(plain, "/addresses/%2Fa%2Fb").reply()[1]["run_id"] == run["run_id"]
    (listed,) = Exchange(plain, "/runs?channel=nats-api").reply()[1]["runs"]
    assert (listed["address"], listed["owner"]) == ("nats-api//a/b", "token:operator")
    over_http = agent.create_app().test_client()
    assert over_http.get("/bonnie/v1/addresses/%2Fa%2Fb").status_code == 404
    assert over_http.get(f"/bonnie/v1/runs/{run['run_id']}").json["response"] == "Hello."


def test_http_errors_and_empty_bodies_are_ordinary_replies(start, plain):
    start("Hello.")
    status, body, headers = Exchange(plain, headers={}).reply()
    assert (status, body["code"], headers["Www-Authenticate"]) == (401, "unauthenticated", ["Bearer"])
    assert Exchange(plain, method="DELETE").reply()[2]["Allow"] == ["GET, HEAD"]
    assert Exchange(plain, "/runs/none/stream").reply()[0] == 404
    run_id = new_run(plain)
    for exchange in (
        Exchange(plain, method="HEAD"),
        Exchange(plain, f"/runs/{run_id}/stream", method="HEAD"),
        Exchange(plain, f"/runs/{run_id}/clear", method="POST"),
    ):
        assert [frame["kind"] for frame in exchange.frames()] == ["headers", "end"]
    prefer = AUTHORIZED | {"prefer": ["respond-async"]}
    status, _, headers = Exchange(plain, f"/runs/{run_id}", {"text": "hi"}, headers=prefer).reply()
    assert (status, headers["Location"]) == (202, [f"/bonnie/v1/runs/{run_id}"])


def test_each_bad_request_gets_one_error_frame(start, plain, broker):
    start(max_body_bytes=100)
    cases = [
        ("unsupported_version", {"version": 2, "method": "PUT"}),
        ("unsupported_version", {"version": None}),
        ("invalid_request", {"request_id": "0123"}),
        ("invalid_request", {"secret": "g" * 64}),
        ("invalid_request", {"timeout_ms": -1}),
        ("invalid_request", {"timeout_ms": 86_400_001}),
        ("invalid_request", {"method": "PUT"}),
        ("invalid_request", {"path": "/" + "a" * 8182}),
        *[
            ("invalid_request", {"path": path})
            for path in (
                "/../x",
                "/a/%2e%2E/b",
                "/a/.",
                "/a%2F..%2Fb",
                "/a#b",
                "/a\\b",
                "/a%5Cb",
                "/%0A",
                "/%zz",
            )
        ],
        ("invalid_request", {"path_": "/console"}),
        ("invalid_request", {"path_": "http://other/bonnie/v1/info"}),
        ("too_large", {"json_body": b"x" * 101, "headers": {"Cookie": ["a"]}}),
        *[
            ("invalid_request", {"headers": {name: ["a"]}})
            for name in ("Cookie", "Host", "X-Forwarded-For", "User-Agent", "Accept ", "")
        ],
        ("invalid_request", {"headers": {"Accept": ["a\r\nCookie: b"]}}),
        ("too_large", {"headers": {"Accept": ["a"] * 65}}),
        ("too_large", {"headers": {"Accept": ["a" * 16379]}}),
    ]
    for code, fields in cases:
        exchange = Exchange(plain, **fields)
        expected = {"version": 1, "request_id": exchange.id, "sequence": 0, "kind": "error", "error": code}
        assert exchange.take() == expected, fields
    whole = as_bytes(Exchange(plain).request)
    for fields in (
        *({"raw": raw} for raw in (b"", b"{", b"[]", b"\xff", whole + b"{}", b"[" * 200_000)),
        *({"extra": None}, {"extra": 1}, {"version": 1.0}, {"body": "a"}, {"headers": {"Accept": "a"}}),
    ):
        frame = Exchange(plain, **fields).take()
        assert (frame["request_id"], frame["error"]) == ("", "invalid_request"), fields
    at_the_limits = {"Accept": ["a"] * 63 + ["a" * (16384 - 63 * 7 - 6)]}
    assert Exchange(plain, "/health", headers=at_the_limits).reply()[0] == 200
    assert [each for each in broker.subscriptions() if not each.startswith("_INBOX")] == [
        "api",
        "api.control",
    ]


def test_a_foreign_reply_subject_gets_nothing_and_starts_nothing(start, plain):
    start("Hello.")
    for inbox in ("_INBOX.other." + "a" * 32, "_INBOX.bonnieapi.short", "_INBOX.bonnieapi.x." + "a" * 32):
        assert Exchange(plain, "/runs", {"text": "hi"}, inbox=inbox).is_silent()
    assert Exchange(plain, "/runs").reply()[1] == {"runs": []}


def test_only_the_api_is_reached_and_the_authenticator_runs_in_the_host(start, plain):
    seen = []

    def authenticate(request):
        seen.append((current_app.name, request.remote_addr, request.headers.get("X-Api-Key")))
        return Principal("key", "user", "ada") if "X-Api-Key" in request.headers else None

    schedules = [Schedule("digest", "0 9 * * *", prompt="Write it.")]
    agent = start(
        authenticator=authenticate,
        authentication_headers=["X-API-Key"],
        agent_options={"schedules": schedules},
    )
    host = Flask("shop")
    host.add_url_rule("/bonnie/v1/private", "private", lambda: "the host's page")
    host.register_blueprint(agent.blueprint)
    key = {"x-api-key": ["k"]}
    assert Exchange(plain, headers={}).reply()[0] == 401
    assert Exchange(plain, headers=key).reply()[1]["channels"] == ["http", "nats-api"]
    assert seen == [("shop", None, None), ("shop", None, "k")]
    assert Exchange(plain, "/private", headers=key).reply()[0] == 404
    assert "digest" in str(Exchange(plain, "/schedules", headers=key).reply()[1])


def test_a_large_reply_is_cut_to_fit_the_broker(make_broker, make_agent, connect):
    broker = make_broker("max_payload: 1024")
    text = "é" * 20_000
    make_agent(text, channels=[NatsApi(subject="api", url=broker.url, authenticator=allow_anonymous)]).start()
    broker.wait_for("api")
    assert Exchange(connect(broker.url), "/runs", {"text": "hi"}).reply()[1]["response"] == text


def test_frames_wait_for_credit_and_forged_controls_give_none(start, plain):
    start(window=2, chunk_bytes=4)
    exchange = Exchange(plain)
    assert [exchange.take()["kind"] for _ in range(2)] == ["headers", "data"]
    for forged in (
        *({"secret": "0" * 64}, {"secret": "é"}, {"version": 2}, {"extra": 1}, {"ack": 2}, {"sequence": 0}),
        *({"inbox": "_INBOX.bonnieapi." + "0" * 32}, {"request_id": "0" * 32}),
    ):
        exchange.control("ack", **{"ack": 1} | forged)
    exchange.control("cancel", secret="0" * 64)
    exchange.control("stop", sequence=900)
    names = {"version": 1, "request_id": exchange.id, "inbox": exchange.inbox, "sequence": 99}
    cancel = as_bytes(names | {"secret": exchange.request["secret"], "kind": "cancel"})
    plain.publish("api.control", cancel.ljust(4097))
    assert exchange.is_silent()

    exchange.control("ack", sequence=50)  # no `ack` key: frame 0
    assert exchange.take()["sequence"] == 2
    exchange.control("ack", sequence=50, ack=2)
    exchange.control("cancel", sequence=49)
    assert exchange.is_silent()
    exchange.controls = 50
    exchange.control("ack", ack=2)
    assert exchange.frames()[-1]["kind"] == "end"


@pytest.mark.parametrize(("window", "error"), [(1, "slow_consumer"), (2, "transport_failure")])
def test_no_credit_in_time_ends_the_request(start, plain, window, error):
    start(window=window, ack_timeout=0.1)
    frames = Exchange(plain, "/health").frames(acks=False)
    assert (len(frames), frames[-1]["error"]) == (window + 1, error)


def test_heartbeats_come_during_a_turn_and_only_a_renew_keeps_the_lease(start, plain):
    gate = threading.Event()
    start(gate, "Late.", lease=1.5, renew_interval=0.1)
    run_id = new_run(plain)
    renewed = Exchange(plain, f"/runs/{run_id}", {"text": "hi"})
    only_acked = Exchange(plain, f"/runs/{run_id}/stream")
    ended = queue.Queue()
    threading.Thread(target=lambda: ended.put(only_acked.frames()[-1]), daemon=True).start()
    while ended.empty():
        frame = renewed.take()
        assert frame["kind"] == "heartbeat"
        renewed.control("ack", ack=frame["sequence"])
        renewed.control("renew")
    assert ended.get()["error"] == "lease_expired"
    gate.set()
    assert renewed.reply()[1]["response"] == "Late."


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_an_abandoned_request_leaves_its_turn_running(start, plain, how):
    gate = threading.Event()
    agent = start(gate, "Late.", max_requests=1)
    run_id = new_run(plain)
    exchange = Exchange(plain, f"/runs/{run_id}", {"text": "hi"}, timeout_ms=100 if how == "timeout" else 0)
    until(lambda: agent.attach(run_id).get().state == "running")
    if how == "cancel":
        exchange.control("cancel")
    assert [(frame["sequence"], frame["error"]) for frame in exchange.frames()] == [(0, "transport_failure")]
    until(lambda: Exchange(plain).frames()[-1]["kind"] == "end")  # its place and its thread are free again
    gate.set()
    assert Exchange(plain, f"/runs/{run_id}?wait=30").reply()[1]["response"] == "Late."


def test_streams_and_other_requests_have_a_pool_each(start, plain):
    gate = threading.Event()
    start(gate, "Done.", max_requests=2, max_streams=1)
    run_id = new_run(plain)
    stream = Exchange(plain, f"/runs/{run_id}/stream?cursor=1")
    assert stream.take()["headers"]["Content-Type"] == ["application/x-ndjson"]
    assert Exchange(plain, f"/runs/{run_id}/%73tream").take()["error"] == "overloaded"
    turn = Exchange(plain, f"/runs/{run_id}", {"text": "hi"})
    plain.publish("api", turn.request, reply=turn.inbox)
    assert turn.take()["error"] == "overloaded"
    assert stream.take()["kind"] == "data"
    waiting = Exchange(plain, f"/runs/{run_id}?wait=30")
    assert Exchange(plain).take()["error"] == "overloaded"
    gate.set()
    assert turn.reply()[1]["response"] == waiting.reply()[1]["response"] == "Done."


def test_a_reader_that_lets_events_pile_up_loses_its_stream_and_holds_up_nobody(start, plain):
    class Talker:
        name, context_tokens = "talker", None

        def complete(self, prompt, progress, stop):
            for _ in range(300):
                progress("text", "word ")
            return Reply(Message("assistant", "Done."))

    start(window=1, agent_options={"model": Talker()})
    run_id = new_run(plain)
    stream = Exchange(plain, f"/runs/{run_id}/stream")
    assert stream.take()["kind"] == "headers"
    assert stream.is_silent()
    assert Exchange(plain, f"/runs/{run_id}", {"text": "hi"}).reply()[1]["response"] == "Done."
    stream.control("ack")
    assert stream.frames()[-1]["error"] == "slow_consumer"


def test_shutdown_fails_open_requests_and_leaves_nothing(start, plain, broker):
    before = set(threading.enumerate())
    agent = start()
    stream = Exchange(plain, f"/runs/{new_run(plain)}/stream")
    assert stream.take()["kind"] == "headers"
    agent.stop()
    assert stream.frames()[-1]["error"] == "transport_failure"
    until(lambda: all(each.startswith("_INBOX") for each in broker.subscriptions()))
    assert not {"bonnie-nats-loop", "bonnie-nats-api"} & {
        each.name for each in set(threading.enumerate()) - before
    }


def test_the_turn_policy_is_the_channels(start, plain):
    gate = threading.Event()
    agent = start(gate, "First.", "Second.", turn_policy="queue")
    run_id = new_run(plain)
    first = Exchange(plain, f"/runs/{run_id}", {"text": "one"})
    until(lambda: agent.attach(run_id).get().state == "running")
    prefer = AUTHORIZED | {"Prefer": ["respond-async"]}
    assert Exchange(plain, f"/runs/{run_id}", {"text": "two"}, headers=prefer).reply()[0] == 202
    gate.set()
    assert first.reply()[1]["response"] == "First."


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"authenticator": None}, "authenticator"),
        *[({"subject": subject}, "subject") for subject in ("", "a.*", "a..b", "a b", "a\n", "a" * 513)],
        *[
            ({"authentication_headers": [name]}, name)
            for name in ("Cookie", "X-Auth-Token", "x_forwarded_for", "Nats-Msg-Id", "a b")
        ],
        ({"turn_policy": "reject"}, "turn_policy"),
        ({"window": 9}, "window"),
        ({"window": 2.5}, "window"),
        ({"max_frame_bytes": 1023}, "max_frame_bytes"),
        ({"max_streams": -1}, "max_streams"),
        ({"lease": 20}, "renew_interval"),
    ],
)
def test_a_mistake_in_the_settings_is_named(options, named):
    with pytest.raises(ConfigError, match=named):
        NatsApi(**{"subject": "api", "authenticator": allow_anonymous} | options)
