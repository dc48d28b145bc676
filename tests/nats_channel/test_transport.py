"""The client's end of the run API, against an agent played with plain nats-py, and against a real one."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from broker_support import take
from support import until

from bonnie import BonnieError, Client, NatsApi, NatsTransport, bearer_token
from bonnie.errors import TooLarge

URL = "http://agent/bonnie/v1"
HEADERS = {"kind": "headers", "status": 200, "lease_ms": 30000, "renew_ms": 10000, "window": 8}
END = {"kind": "end"}


def data(body):
    return {"kind": "data", "data": base64.b64encode(body).decode()}


@pytest.fixture
def session(broker, cleanup):
    def make(**options):
        made = cleanup.enter_context(requests.Session())
        made.mount("http://", NatsTransport(subject="api", url=broker.url, **options))
        return made

    return make


@pytest.fixture
def agent(plain, cleanup):
    class PlayedAgent:
        def __init__(self):
            self.requests, self.controls = plain.listen("api"), plain.listen("api.control")
            self.pool = cleanup.enter_context(ThreadPoolExecutor())

        def receive(self, function, *arguments, **options):
            """Has the client call it, and returns that call's future once the request is here."""
            future = self.pool.submit(function, *arguments, **options)
            self.message = self.requests.get(timeout=30)
            self.request, self.sequence = json.loads(self.message.data), 0
            return future

        def send(self, *frames):
            for frame in frames:
                names = {"version": 1, "request_id": self.request["request_id"], "sequence": self.sequence}
                plain.publish(self.message.reply, names | frame)
                self.sequence += 1

    return PlayedAgent()


def test_the_request_and_its_controls_are_the_contracts(agent, session, broker):
    future = agent.receive(
        session().post,
        f"{URL}/addresses/a%2Fb?x=1",
        b"{}",
        headers={"authorization": "Bearer t"},
        stream=True,
    )
    request_id, secret, inbox = agent.request["request_id"], agent.request["secret"], agent.message.reply
    assert (len(request_id), len(secret), inbox[:-32]) == (32, 64, "_INBOX.bonnieapi.")
    assert agent.message.data.decode() == (
        f'{{"version":1,"request_id":"{request_id}","method":"POST","path":"/bonnie/v1/addresses/a%2Fb?x=1",'
        f'"headers":{{"Accept":["*/*"],"Authorization":["Bearer t"]}},"body":"e30=","secret":"{secret}"}}'
    )
    agent.send(HEADERS | {"status": 201, "headers": {"Allow": ["GET", "POST"]}}, data(b"abcd"))
    response = future.result()
    assert (response.status_code, response.headers["allow"]) == (201, "GET, POST")
    names = f'{{"version":1,"request_id":"{request_id}","inbox":"{inbox}","secret":"{secret}",'
    assert agent.controls.get(timeout=30).data.decode() == names + '"sequence":1,"kind":"ack"}'
    assert response.raw.read(3) + response.raw.read(3) == b"abcd"
    assert agent.controls.get(timeout=30).data.decode() == names + '"sequence":2,"kind":"ack","ack":1}'
    response.close()
    assert agent.controls.get(timeout=30).data.decode() == names + '"sequence":3,"kind":"cancel"}'
    until(lambda: inbox not in broker.subscriptions())


def test_a_damaged_reply_is_an_error_and_never_a_clean_end(agent, session):
    client = session()
    for frames, cause in [
        ([HEADERS, data(b"a"), END | {"sequence": 3}], "frame 3 came in place of frame 2"),
        ([HEADERS, data(b"b") | {"sequence": 2}, data(b"a") | {"sequence": 1}], "in place of"),
        ([HEADERS, data(b"a"), data(b"a") | {"sequence": 1}], "in place of"),
        ([data(b"a")], "out of order"),
        ([END], "out of order"),
        ([HEADERS, HEADERS], "out of order"),
        ([HEADERS, {"kind": "trailers"}], "unknown"),
        ([HEADERS, END | {"extra": 1}], "malformed"),
        ([HEADERS, data(b"a" * 50_000)], "oversized"),
        ([HEADERS, END | {"version": 2}], "wrong version"),
        ([HEADERS, END | {"request_id": "0" * 32}], "request ID"),
        *[([HEADERS | bad], "unusable") for bad in ({"status": 101}, {"window": 9}, {"renew_ms": 15000})],
        ([HEADERS, data(b"a"), {"kind": "error", "error": "slow_consumer"}], "slow_consumer"),
        ([HEADERS | {"lease_ms": 100, "renew_ms": 20}], "silent"),
    ]:
        future = agent.receive(client.get, f"{URL}/info")
        agent.send(*frames)
        with pytest.raises(requests.ConnectionError, match=cause):
            future.result()


def test_an_agent_that_ignores_its_window_is_cancelled(agent, session):
    future = agent.receive(session().get, f"{URL}/info", stream=True)
    agent.send(HEADERS | {"window": 2})
    response = future.result()
    agent.send(*[data(b"a")] * 4, END)
    assert [take(agent.controls)["kind"] for _ in range(2)] == ["ack", "cancel"]
    with pytest.raises(requests.ConnectionError, match="window"):
        _ = response.content


def test_the_lease_is_renewed_and_heartbeats_carry_a_long_turn(agent, session):
    future = agent.receive(session(renew_interval=0.05).get, f"{URL}/info")
    agent.send({"kind": "heartbeat"})
    kinds = []
    until(lambda: kinds.append(take(agent.controls)["kind"]) or ("ack" in kinds and kinds.count("renew") > 2))
    agent.send(HEADERS, data(b"a"), {"kind": "heartbeat"}, data(b""), data(b"b"), END)
    assert future.result().content == b"ab"


def test_a_timeout_is_passed_on_and_cancels(agent, session):
    future = agent.receive(session().get, f"{URL}/info", timeout=0.1)
    assert agent.request["timeout_ms"] >= 100
    with pytest.raises(requests.ReadTimeout):
        future.result()
    assert take(agent.controls)["kind"] == "cancel"


def test_refusals_look_as_they_would_over_http(agent, session):
    client = session(max_requests=1)
    for code, status in (("invalid_request", 400), ("too_large", 413), ("overloaded", 503)):
        future = agent.receive(client.get, f"{URL}/info")
        assert client.get(f"{URL}/info").json()["code"] == "overloaded"  # the transport's own cap
        agent.send({"kind": "error", "error": code})
        assert future.result().status_code == status
    assert "max_payload" in client.post(f"{URL}/runs", b"x" * 800_000).json()["error"]
    assert agent.requests.empty()


def test_no_agent_and_no_broker_are_named_at_once(broker, session):
    with pytest.raises(requests.ConnectTimeout, match="no agent is listening on api"):
        session().get(f"{URL}/info")
    broker.kill()
    with pytest.raises(requests.ConnectTimeout, match="cannot be reached"):
        session().get(f"{URL}/info")


def test_a_lost_connection_fails_the_request_and_sends_nothing_again(agent, session, broker):
    client = session()
    future = agent.receive(client.post, f"{URL}/runs", b"{}")
    broker.kill()
    with pytest.raises(requests.ConnectionError, match="lost"):
        future.result()
    broker.start()
    broker.wait_for("api")
    future = agent.receive(client.get, f"{URL}/info")
    assert agent.request["method"] == "GET"
    agent.send(HEADERS, END)
    assert future.result().ok


@pytest.fixture
def client_of(broker, make_agent, cleanup):
    def make(*script):
        make_agent(
            *script, channels=[NatsApi(subject="api", url=broker.url, authenticator=bearer_token("t"))]
        ).start()
        broker.wait_for("api")
        transport = NatsTransport(subject="api", url=broker.url)
        cleanup.callback(transport.close)
        return Client(token="t", transport=transport)

    return make


def test_the_client_works_over_nats(client_of):
    client = client_of("x" * 2_000_000)
    assert len(client.at("desk").send("hi").response) == 2_000_000
    with pytest.raises(TooLarge):
        client.at("desk").send("x" * 900_000)
    with pytest.raises(BonnieError, match="dot segment"):
        client.at("a/../b").get()


def test_a_clients_stream_goes_on_by_cursor_after_a_broker_restart(client_of, broker):
    gate = threading.Event()
    desk = client_of(gate, "Done.").at("desk")
    desk.send("hi", wait=False)
    seen = []
    for event in desk.events():
        if event.type == "run_state":
            seen.append(event.state)
        if event.state == "running":
            broker.kill()
            gate.set()
            broker.start()
        if event.state == "completed":
            break
    assert seen == ["pending", "running", "completed"]
