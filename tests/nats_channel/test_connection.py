"""Logging in, TLS, a host's own connection, and a broker that is down."""

import os
import ssl
import threading

import nkeys
import pytest
from broker_support import certificate, nats_server, take
from flask import Flask, current_app
from support import until

from bonnie import Client, ConfigError, NatsApi, NatsTasks, NatsTransport, allow_anonymous
from bonnie.redaction import scrub

SUBJECTS = {"subject": "tasks", "answer_subject": "answers", "result_subject": "results"}
SECRET = "s3cret/and+more"


def api(**options):
    return NatsApi(subject="api", authenticator=allow_anonymous, **options)


def faults(channel):
    return " ".join(f"{each.text} {each.remedy}" for each in channel.diagnose() if each.remedy)


@pytest.fixture
def round_trip(make_agent, cleanup):
    def through(broker, **options):
        make_agent(channels=[channel := api(**options)]).start()
        broker.wait_for("api")
        transport = NatsTransport(subject="api", **options)
        cleanup.callback(transport.close)
        assert list(Client(transport=transport).info().channels) == ["http", "nats-api"]
        assert faults(channel) == ""

    return through


@pytest.mark.parametrize("method", ["token", "password", "url", "nkey"])
def test_each_way_to_log_in_works_from_the_environment(make_broker, round_trip, method):
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER)
    by_password = f'user: ada, password: "{SECRET}"'
    rule, variables = {
        "token": (f'token: "{SECRET}"', {"NATS_TOKEN": SECRET}),
        "password": (by_password, {"NATS_USERNAME": "ada", "NATS_PASSWORD": SECRET}),
        "url": (by_password, {}),
        "nkey": (
            f"users: [{{nkey: {nkeys.from_seed(seed).public_key.decode()}}}]",
            {"NATS_NKEY_SEED": f"{seed.decode()}\n"},
        ),
    }[method]
    broker = make_broker(f"authorization {{ {rule} }}")
    login = "ada:s3cret%2Fand+more@" if method == "url" else ""
    os.environ.update(variables, NATS_URL=broker.url.replace("//", f"//{login}"))
    round_trip(broker)
    assert scrub(seed.decode() if method == "nkey" else SECRET) == "[redacted]"


def test_wrong_credentials_are_named_and_never_shown(make_broker, make_agent, caplog):
    broker = make_broker('authorization { token: "right" }')
    os.environ["NATS_PASSWORD"] = "for another way to log in"
    make_agent(channels=[channel := api(url=broker.url, token=SECRET)]).start()
    until(lambda: broker.log.count("authentication error") > 2)
    assert caplog.text.count("refuses the credentials") == 1
    assert "NATS_TOKEN" in faults(channel)
    assert SECRET not in caplog.text + faults(channel) + repr(channel)


@pytest.mark.parametrize("login", [{}, {"token": SECRET}, {"username": "ada", "password": SECRET}])
def test_a_refusal_is_named_though_the_broker_hangs_up_at_once(make_broker, make_agent, login):
    broker = make_broker('authorization { token: "right" }')
    make_agent(channels=[channel := api(url=broker.url, **login)])
    said = {faults(channel) for _ in range(200)}  # the hang-up overtakes the reason in some tries only
    assert [each for each in said if "refuses the credentials" not in each] == []


def test_tls_with_a_client_certificate(make_broker, make_agent, round_trip, tmp_path):
    cert, key = certificate(tmp_path)
    broker = make_broker(f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}')
    make_agent(channels=[distrustful := api(url=broker.url)])
    assert "NATS_CA" in faults(distrustful)
    os.environ.update(NATS_CA=cert, NATS_CERT=cert, NATS_KEY=key)
    round_trip(broker, url=broker.url)


def test_tls_is_never_dropped_for_a_broker_without_it(broker, make_agent):
    make_agent(channels=[channel := api(url=broker.url, tls=ssl.create_default_context())])
    assert "secure connection" in faults(channel)


@pytest.mark.parametrize("as_given", [list, ", ".join])
def test_the_next_broker_is_used_when_the_first_goes_down(broker, make_agent, cleanup, tmp_path, as_given):
    second = cleanup.enter_context(nats_server(tmp_path / "second", 'authorization { token: "a,b" }'))
    urls = as_given([broker.url, second.url.replace("//", "//a,b@")])
    make_agent(channels=[channel := api(url=urls)]).start()
    broker.wait_for("api")
    broker.kill()
    second.wait_for("api")
    transport = NatsTransport(subject="api", url=urls)
    cleanup.callback(transport.close)
    assert "nats-api" in Client(transport=transport).info().channels
    second.kill()
    assert faults(channel).count("cannot be reached") == 2


def test_a_brokers_connection_limit_is_named(make_broker, make_agent, connect):
    broker = make_broker("max_connections: 1")
    connect(broker.url)
    make_agent(channels=[channel := api(url=broker.url)])
    for found in {faults(channel) for _ in range(50)}:  # the broker's refusal races with its hang-up
        assert found.endswith("limit of connections. Raise its max_connections.")


def test_a_websocket_url(make_broker, round_trip):
    pytest.importorskip("aiohttp", reason="install it with: pip install aiohttp")
    broker = make_broker('websocket { host: "127.0.0.1", port: -1, no_tls: true }')
    round_trip(broker, url=broker.ports["websocket"][0])


@pytest.mark.parametrize(
    ("options", "variables", "named"),
    [
        ({"url": None}, {}, "NATS_URL"),
        *[
            ({"url": url}, {}, "one nats://")
            for url in (
                "localhost:4222",
                "http://h",
                "nats://h/x",
                "nats://h?x",
                "nats://a,b",
                "nats://h:x",
                "nats://",
            )
        ],
        ({"token": "t", "username": "u", "password": "p"}, {}, "one way"),
        ({"url": "nats://u:p@h", "token": "t"}, {}, "one way"),
        ({}, {"NATS_TOKEN": "t", "NATS_NKEY_SEED": "s"}, "one way"),
        ({"username": "u"}, {}, "NATS_PASSWORD"),
        ({"nkey_seed": "/etc/user.nk"}, {}, "not a path"),
        ({}, {"NATS_CA": "missing.pem"}, "PEM file"),
        ({"connection": lambda: None}, {}, "one or the other"),
        ({"url": None, "connection": object()}, {}, "function"),
    ],
)
def test_a_mistake_is_named_when_the_agent_is_made(make_agent, options, variables, named):
    os.environ.update(variables)
    with pytest.raises(ConfigError, match=named):
        make_agent(channels=[api(**{"url": "nats://127.0.0.1:1"} | options)])


def test_a_broker_that_is_down_is_logged_once_and_waited_for_while_http_goes_on(broker, serve, caplog):
    caplog.set_level("DEBUG", "bonnie")
    broker.kill()
    http = serve("Hello.", channels=[channel := api(url=broker.url)])
    for outage in (1, 2):
        tries = caplog.text.count("channel stopped on")
        until(lambda tries=tries: caplog.text.count("channel stopped on") >= tries + 2)
        assert caplog.text.count("channel is down") == outage
        assert http.get("/health").ok and "cannot be reached" in faults(channel)
        broker.start()
        until(lambda outage=outage: caplog.text.count("channel is connected") == outage)
        broker.kill()
    assert http.say("hi")["response"] == "Hello."


def test_both_channels_share_one_loop_and_only_the_owner_subscribes(broker, make_agent):
    def make():
        agent = make_agent(channels=[api(url=broker.url), NatsTasks(url=broker.url, **SUBJECTS)])
        agent.start()
        return agent

    expected = ["answers", "api", "api.control", "tasks"]
    owner = make()
    until(lambda: broker.subscriptions() == expected)
    follower = make()
    assert [each.name for each in threading.enumerate()].count("bonnie-nats-loop") == 1
    until(lambda: follower._node._relay)
    assert broker.subscriptions() == expected
    owner.stop()
    until(lambda: follower._node.is_leader and broker.subscriptions() == expected)


def test_a_hosts_connection_is_used_across_its_reconnects_and_left_open(broker, connect, make_agent):
    host, asked_in = connect(broker.url), []

    def connection():
        asked_in.append(current_app.name)
        return host.nc, host.loop

    channels = [api(connection=connection), NatsTasks(connection=connection, **SUBJECTS)]
    agent = make_agent(lambda prompt: "Done.", channels=channels)
    Flask("shop").register_blueprint(agent.blueprint)
    results = host.listen("results")
    assert asked_in == []
    agent.start()
    expected = ["answers", "api", "api.control", "results", "tasks"]
    until(lambda: broker.subscriptions() == expected)
    broker.kill()
    until(lambda: len(asked_in) > 3)
    broker.start()
    until(lambda: broker.subscriptions() == expected)
    host.publish("tasks", {"task_id": "t", "text": "hi"})
    assert take(results)["response"] == "Done."
    transport = NatsTransport(subject="api", connection=lambda: (host.nc, host.loop))
    assert Client(transport=transport).at("desk").send("hi").response == "Done."
    transport.close()
    agent.stop()
    until(lambda: broker.subscriptions() == ["results"])
    assert host.nc.is_connected and set(asked_in) == {"shop"}


def test_doctor_names_a_broker_without_jetstream(make_broker, make_agent, tmp_path):
    (tmp_path / "core.conf").write_text("port: -1")
    channel = NatsTasks(url=make_broker(tmp_path / "core.conf").url, root_subject="shop", agent_id="a1")
    make_agent(channels=[channel])
    assert "no JetStream" in faults(channel)
