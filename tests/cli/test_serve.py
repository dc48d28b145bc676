import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from broker_support import nats_server
from client_support import bonnie
from databases import stored_bytes
from support import BIN, Gunicorn, until

from bonnie.cli.server import Server

APP = """
    import os
    from bonnie import Bonnie
    from bonnie.testing import ScriptedModel

    app = Bonnie(model=ScriptedModel(lambda prompt: "first " + os.environ["WORD"])).create_app()
"""


@pytest.fixture
def serving(gunicorn):
    def make(source, *arguments) -> Gunicorn:
        server = gunicorn(source)
        server.command = [str(BIN / "bonnie"), "serve", "--addr", "127.0.0.1:0", *arguments]
        return server

    return make


def test_sighup_loads_code_and_env_again_and_sigterm_stops(serving):
    Path(".env").write_text("WORD=old\n")
    server = serving(APP, "--journal", "data")
    api = server.start()
    assert api.say("hi")["response"] == "first old"
    Path("app.py").write_text(Path("app.py").read_text().replace("first", "the second"))
    Path(".env").write_text("WORD=new\n")
    server.process.send_signal(signal.SIGHUP)
    until(lambda: len(server.owner_pids()) == 2, 90)
    assert api.say("hi")["response"] == "the second new"
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert stored_bytes(Path("data")) and not Path(".bonnie").exists()


def test_model_flag(serving):
    api = serving("from bonnie import Bonnie\nagent = Bonnie()", "--model", "demo").start()
    assert "stand-in" in api.say("hi")["response"]


@pytest.mark.parametrize(
    ("source", "arguments", "advice"),
    [
        ("from bonnie import Bonnie\nagent = Bonnie()", (), "No model is set"),
        (APP, ("--model", "demo"), "--model has no effect"),
        (APP.replace("Bonnie(", "Bonnie(journal='a', "), ("--journal", "b"), "--journal has no effect"),
    ],
)
def test_set_up_mistake_is_one_line(serving, source, arguments, advice):
    server = serving(source, *arguments)
    server.launch()
    assert server.process.wait(90) != 0
    assert (server.log.count(advice), "Traceback" in server.log) == (1, False)


def test_flags_beat_the_config_file_and_that_the_environment(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(".")  # so that what gunicorn adds is undone

    def settings(**flags):
        config = Server(flags).cfg
        assert Path.cwd().samefile(tmp_path)
        return config.bind, config.workers, config.threads

    assert settings() == (["0.0.0.0:8080"], 1, 512)
    Path(".env").write_text("PORT=9000\nWEB_CONCURRENCY=3\n")
    assert settings() == (["0.0.0.0:9000"], 3, 512)
    Path("gunicorn.conf.py").write_text("bind = '127.0.0.1:9001'\nthreads = 7\n")
    assert settings() == (["127.0.0.1:9001"], 3, 7)
    assert settings(bind="127.0.0.1:9002")[0] == ["127.0.0.1:9002"]


def test_refusals_before_starting(monkeypatch):
    assert "bonnie init" in bonnie("serve").stderr
    Path("app.py").touch()
    assert "Write :8080" in bonnie("serve", "--addr", "http://x").stderr
    assert "Write 30s" in bonnie("serve", "--shutdown-timeout", "soon").stderr
    assert bonnie("serve", "--no-listener", "--addr", ":1").exit_code == 2


def test_port_that_is_no_number():
    Path("app.py").touch()
    ended = subprocess.run(
        [BIN / "bonnie", "serve"],
        env=os.environ | {"PORT": "http"},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert ended.returncode == 1
    assert re.fullmatch(r"Error: PORT=http is not usable\..*", ended.stderr.strip())


def test_no_listener_takes_the_same_flags(tmp_path):
    Path("app.py").write_text(
        "from bonnie import Bonnie, NatsApi, allow_anonymous\n"
        "agent = Bonnie(channels=[NatsApi(subject='desk', authenticator=allow_anonymous)])\n"
    )
    flags = ["--no-listener", "--model", "demo", "--journal", "data", "--shutdown-timeout", "5s"]
    with nats_server(tmp_path) as broker:
        Path(".env").write_text(f"NATS_URL={broker.url}\n")
        with subprocess.Popen([BIN / "bonnie", "serve", *flags]) as server:
            try:
                broker.wait_for("desk")
                assert "stand-in" in bonnie("chat", "--nats", "desk", stdin="hi\n").stdout
            finally:
                server.terminate()
    assert (server.returncode, bool(stored_bytes(Path("data")))) == (0, True)
