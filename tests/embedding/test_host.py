"""An agent's blueprint inside somebody else's application."""

import json
import os
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from flask import Flask, abort, current_app, g, has_request_context, request
from flask.json.provider import DefaultJSONProvider
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text
from support import BIN, Api, until

from bonnie import Approval, ConfigError, Limits, Principal, Schedule, allow_anonymous, tool
from bonnie.testing import call

TOKEN = "a-token-for-the-tests"


def host_of(agent, **config):
    host = Flask("host")
    host.config.update(config)
    host.register_blueprint(agent.blueprint, url_prefix="/agent")
    return host


@pytest.mark.parametrize(
    ("config", "token", "status"),
    [({}, "", 401), ({"DEBUG": True}, "", 200), ({"TESTING": True}, "", 200), ({}, TOKEN, 200)],
)
def test_outside_development_it_needs_a_credential(make_agent, listen, monkeypatch, config, token, status):
    monkeypatch.setenv("BONNIE_API_TOKEN", token)
    api = Api(listen(host_of(make_agent("Hello."), **config)) + "/agent", token)
    response = api.post("/runs", {"text": "Hi"})
    assert response.status_code == status
    assert ("Hello." if status == 200 else "BONNIE_API_TOKEN") in response.text


def test_one_agent_serves_each_app_that_a_factory_makes(make_agent):
    def which() -> str:
        return current_app.config["WHICH"]

    agent = make_agent(*[call("which"), lambda prompt: prompt.messages[-1].text] * 2, tools=[which])
    for name in ("first", "second"):
        client = host_of(agent, TESTING=True, WHICH=name).test_client()
        assert client.post("/agent/bonnie/v1/runs", json={"text": "Hi"}).json["response"] == name


def test_two_agents_in_one_app_share_nothing(make_agent, listen, tmp_path):
    host = Flask("host")
    for name in ("sales", "help"):
        agent = make_agent(name, name=name, journal=tmp_path / name, authenticator=allow_anonymous)
        host.register_blueprint(agent.blueprint, url_prefix=f"/{name}")
    url = listen(host)
    for name, other in (("sales", "help"), ("help", "sales")):
        api = Api(f"{url}/{name}")
        accepted = api.post("/runs", {"text": "Hi", "address": "desk"}, headers={"Prefer": "respond-async"})
        run_id = accepted.json()["run_id"]
        assert accepted.headers["Location"] == f"/{name}/bonnie/v1/runs/{run_id}"
        assert api.settled(run_id)["response"] == name
        assert Api(f"{url}/{other}").get(f"/runs/{run_id}").status_code == 404
        document = api.ok("/openapi.json")
        assert (document["info"]["title"], document["servers"]) == (name, [{"url": f"/{name}"}])


def test_two_agents_on_one_journal_are_refused_in_plain_words(make_agent):
    host = host_of(make_agent())
    with pytest.raises(ConfigError, match="journal"):
        host.register_blueprint(make_agent().blueprint, url_prefix="/other")


def test_the_hosts_error_pages_stay_its_own_and_bonnies_stay_json(make_agent):
    host = host_of(make_agent(authenticator=allow_anonymous))
    host.add_url_rule("/broken", "broken", lambda: 1 / 0)
    host.register_error_handler(Exception, lambda error: ("The host's page", getattr(error, "code", 500)))
    client = host.test_client()
    for method, path, status in [("GET", "/nothing", 404), ("GET", "/broken", 500), ("PUT", "/broken", 405)]:
        response = client.open(path, method=method)
        assert (response.status_code, response.text) == (status, "The host's page")
    assert client.get("/agent/nothing").text == "The host's page"
    for method, path, status in [("GET", "nothing", 404), ("PUT", "runs", 405), ("POST", "runs", 400)]:
        response = client.open(f"/agent/bonnie/v1/{path}", method=method)
        assert (response.status_code, set(response.json)) == (status, {"error", "code"})


def test_a_hosts_abort_in_the_authenticator_is_a_refusal(make_agent):
    client = host_of(make_agent(authenticator=lambda request: abort(401))).test_client()
    assert client.get("/agent/bonnie/v1/runs").json["code"] == "unauthenticated"


@pytest.mark.parametrize(
    ("limit", "size", "statuses"), [(100, 5000, (413, 200)), (None, 2 << 20, (200, 413))]
)
def test_each_keeps_its_own_size_limit(make_agent, limit, size, statuses):
    host = host_of(make_agent("Read."), TESTING=True, MAX_CONTENT_LENGTH=limit)
    host.add_url_rule("/upload", "upload", lambda: str(len(request.get_data())), methods=["POST"])
    paths = ("/upload", "/agent/bonnie/v1/runs")
    sent = [host.test_client().post(path, json={"text": "x" * size}) for path in paths]
    assert tuple(each.status_code for each in sent) == statuses


def test_each_keeps_its_own_json(make_agent):
    class Enveloping(DefaultJSONProvider):
        def dumps(self, value, **options):
            return json.dumps({"data": value})

        def loads(self, text, **options):
            return json.loads(text)["data"]

    host = Flask("host")
    host.json = Enveloping(host)
    host.add_url_rule("/echo", "echo", lambda: request.json, methods=["POST"])
    host.register_blueprint(make_agent("Hello.", authenticator=allow_anonymous).blueprint)
    client = host.test_client()
    assert client.post("/echo", data='{"data": [1]}', mimetype="application/json").text == '{"data": [1]}\n'
    assert json.loads(client.post("/bonnie/v1/runs", data='{"text": "Hi"}').text)["response"] == "Hello."


def test_logging_signals_and_config_are_left_alone():
    program = """
        import logging, signal
        from flask import Flask

        host = Flask("host")
        host.testing = True

        def state():
            loggers = [logging.getLogger(name) for name in ("", "bonnie", "werkzeug", "schedule")]
            return (
                [(each.level, each.propagate, list(each.handlers), list(each.filters)) for each in loggers],
                [signal.getsignal(number) for number in signal.valid_signals()],
                dict(host.config), host.json, host.wsgi_app, dict(host.error_handler_spec),
            )

        before = state()
        from bonnie import Bonnie, Schedule
        agent = Bonnie(model="demo", schedules=[Schedule("digest", "0 9 * * *", prompt="Go.")])
        host.register_blueprint(agent.blueprint, url_prefix="/agent")
        body = {"text": "Hi", "output_schema": {"type": "string", "pattern": "Hi"}}
        assert host.test_client().post("/agent/bonnie/v1/runs", json=body).status_code == 200
        assert state() == before
    """
    ended = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "", "")


@pytest.mark.sqlite_only
def test_the_hosts_pages_work_when_the_journal_cannot_be_opened(make_agent, tmp_path):
    (tmp_path / "journal").write_text("a file is in the way")
    host = host_of(make_agent(), TESTING=True)
    host.add_url_rule("/", "home", lambda: "Home")
    assert host.test_client().get("/").text == "Home"
    assert host.test_client().get("/agent/bonnie/v1/runs").status_code == 503


def test_each_callback_gets_a_fresh_context_that_is_torn_down(make_agent, listen):
    entered, torn_down = [], []

    def noting(name, result=None):
        def callback(*arguments):
            assert current_app.name == "host" and "name" not in g
            g.name = name
            entered.append(name)
            return result

        return callback

    @tool(approval=Approval(when=noting("when", False)))
    def look() -> str:
        assert not has_request_context()
        return noting("tool", "seen")()

    agent = make_agent(
        [call("look"), call("look")],
        "Done.",
        authenticator=lambda request: Principal("test", "user", "ada"),
        instructions=noting("instructions", "Help."),
        tools=lambda run, principal: noting("tools", [look])(),
        limits=noting("limits", Limits()),
        before_model=noting("before_model"),
        on_usage=noting("on_usage"),
        authorize=noting("authorize", True),
        trigger_authorizer=noting("trigger_authorizer", True),
        schedules=[Schedule("tidy", "0 0 29 2 *", run=noting("run"))],
    )
    host = host_of(agent)
    host.teardown_appcontext(lambda error: "name" in g and torn_down.append(g.name))
    api = Api(listen(host) + "/agent")
    assert api.history(api.say("Look twice")["run_id"]).count(("tool", "seen")) == 2
    api.ok("/schedules/tidy/trigger", {})
    until(lambda: "run" in torn_down)
    assert sorted(torn_down) == sorted(entered)
    expected = "authorize before_model instructions limits on_usage run tool tools trigger_authorizer when"
    assert sorted(set(entered)) == expected.split()


def test_flask_sqlalchemy_sessions_end_with_each_tool_call(make_agent, tmp_path):
    db = SQLAlchemy()

    def note(word: str, commit: bool) -> str:
        db.session.execute(text("INSERT INTO notes VALUES (:word)"), {"word": word})
        if not commit:
            raise RuntimeError("after the insert")
        db.session.commit()
        return "noted"

    calls = [call("note", word="lost", commit=False), call("note", word="kept", commit=True)]
    agent = make_agent(calls, "Done.", tools=[note])
    db.init_app(host := host_of(agent, SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/host.db"))
    with host.app_context():
        db.session.execute(text("CREATE TABLE notes (word)"))
        db.session.commit()
        assert agent.at("desk").send("Note them").response == "Done."
        assert db.engine.pool.checkedout() == 0
        assert db.session.scalars(text("SELECT word FROM notes")).all() == ["kept"]
        db.engine.dispose()


def test_a_hosts_view_can_call_the_agent_under_its_request(make_agent):
    def where() -> str:
        return f"{has_request_context()} {threading.current_thread().name}"

    agent = make_agent(call("where"), lambda prompt: prompt.messages[-1].text, tools=[where])
    host = host_of(agent)
    host.add_url_rule("/ask", "ask", lambda: agent.at("desk").send("Where?").response)
    assert host.test_client().get("/ask").text.startswith("False bonnie-")


FACTORY = """
    import os, signal
    from flask import Flask
    from flask_migrate import Migrate
    from flask_sqlalchemy import SQLAlchemy
    from bonnie import Bonnie, Schedule

    def pid() -> str:
        return f"pid {os.getpid()}"

    def create_app():
        app = Flask(__name__)
        app.config["SQLALCHEMY_DATABASE_URI"] = "sqlite:///host.db"
        Migrate(app, SQLAlchemy(app))
        agent = Bonnie(model="demo", tools=[pid], schedules=[Schedule("tick", "0 0 29 2 *", prompt="Go.")])
        app.register_blueprint(agent.blueprint, url_prefix="/agent")
        return app
"""


def test_flask_shell_and_flask_db_start_no_runner(tmp_path):
    (tmp_path / "app.py").write_text(textwrap.dedent(FACTORY))

    def flask(*arguments, typed=""):
        ended = subprocess.run([BIN / "flask", *arguments], input=typed, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    assert "['MainThread']" in flask(
        "shell", typed="import threading; [t.name for t in threading.enumerate()]\n"
    )
    flask("db", "init")
    flask("db", "upgrade")
    assert (tmp_path / "instance/host.db").exists()
    assert not (tmp_path / ".bonnie").exists()


@pytest.mark.parametrize("options", [[], ["--preload"]], ids=["plain", "preload"])
@pytest.mark.sqlite_only
def test_a_factory_under_three_workers_has_one_runner(gunicorn, tmp_path, options):
    server = gunicorn(FACTORY, "-w", "3", "--threads", "8", *options, env={"BONNIE_API_TOKEN": TOKEN})
    server.command[-1] = "app:create_app()"
    server.launch()
    until((tmp_path / ".bonnie/owner.lock").exists)  # before any request
    api = Api(re.search(r"Listening at: (\S+)", server.log)[1] + "/agent", TOKEN)

    def runner(_):
        return re.search(r"pid (\d+)", api.say("pid")["response"])[1]

    with ThreadPoolExecutor(4) as pool:
        [first] = set(pool.map(runner, range(12)))
    os.kill(int(first), 9)
    until(lambda: "was sent SIGKILL" in server.log)
    assert runner(0) != first
