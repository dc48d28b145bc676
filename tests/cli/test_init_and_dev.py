import re
import signal
import socket
import subprocess
from pathlib import Path

import pexpect
import pytest
import requests
from client_support import READY, bonnie
from support import BIN, Api, until

from bonnie.cli.dev.reloader import is_source


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def is_refused(url):
    try:
        requests.get(url, timeout=60)
    except requests.ConnectionError:
        return True
    return False


@pytest.mark.gate
def test_new_agent_answers_and_streams_under_plain_gunicorn(gunicorn, tmp_path):
    assert bonnie("init", "my bot").stdout.endswith("cd 'my bot'\n  bonnie dev\n")
    Path("my bot/.env").write_text(Path("my bot/.env.example").read_text())
    api = gunicorn(None, folder=tmp_path / "my bot").start()
    run = api.say("save note buy milk")
    with api.stream(run["run_id"]) as events:
        assert next(events)["state"] == "pending"
    api.answer(run["run_id"], approved=True)
    assert Path("my bot/notes.txt").read_text() == "buy milk\n"


def test_init_never_overwrites():
    Path(".gitignore").write_text("mine\n")
    assert "Kept your .gitignore" in bonnie("init").stdout
    assert Path(".gitignore").read_text() == "mine\n"
    Path("instructions.md").unlink()
    before = contents()
    assert bonnie("init", "--model", "openai/gpt-5").exit_code == 1
    assert contents() == before


def test_init_with_a_model():
    assert "anthropic, openai" in bonnie("init", "--model", "gpt-5").stderr
    assert contents() == {}
    assert "set OPENAI_API_KEY" in bonnie("init", "--model", "openai/gpt-5").stdout
    assert 'or "openai/gpt-5"' in Path("app.py").read_text()
    assert "OPENAI_API_KEY=" in Path(".env.example").read_text()


def test_dev_restarts_waits_out_an_error_and_keeps_the_conversation(terminal):
    bonnie("init", "bot")
    Path("bot/.env").write_text("BONNIE_API_TOKEN=a-long-secret\n")
    app = Path("bot/app.py")
    source = app.read_text()
    dev = terminal("dev", "bot", "--addr", ":0")
    dev.expect(r"Serving at (http://127\.0\.0\.1:\d+)/")
    api = Api(dev.match[1], "a-long-secret")
    dev.expect_exact(READY)
    dev.send("save note milk\r")
    dev.expect_exact("approve? [y/n]")
    app.write_text(f"{source}def (:\n")
    dev.expect_exact("SyntaxError")
    dev.expect_exact("Save a fix")
    assert api.get("/info").json()["code"] == "unavailable"
    app.write_text(source.replace("Saved in", "Filed under"))
    dev.expect_exact("Serving at")
    dev.expect_exact(READY)
    dev.send("y\r")
    dev.expect_exact("Filed under notes.txt")
    dev.expect_exact(READY)
    dev.sendeof()
    dev.expect(pexpect.EOF)
    assert dev.wait() == 0
    assert is_refused(api.url)


EMBEDDED = """
import os
from flask import Flask
from bonnie import Bonnie
from bonnie.testing import ScriptedModel

agent = Bonnie(model=ScriptedModel(lambda prompt: "clock " + os.environ["BONNIE_DEV_SCHEDULE_CLOCK"]))
app = Flask(__name__)
app.register_blueprint(agent.blueprint, url_prefix="/agent")
"""


def test_dev_chats_through_a_pipe_with_an_agent_under_a_prefix():
    Path("app.py").write_text(EMBEDDED)
    command = [BIN / "bonnie", "dev", "--addr", ":0", "--schedule-clock=true"]
    ended = subprocess.run(command, input="hi\n", capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "clock 1\n")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_dev_without_the_chat_serves_the_console_and_leaves_no_server_behind(ending):
    bonnie("init")
    command = [BIN / "bonnie", "dev", "--tui=false", "--web", ".", "--addr", "localhost:0"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as dev:
        try:
            url = next(found for line in dev.stderr if (found := re.search(r"Console: (\S+)", line)))[1]
            assert "text/html" in requests.get(url, timeout=60).headers["Content-Type"]
        finally:
            dev.send_signal(ending)
        assert dev.wait(60) == (0 if ending == signal.SIGINT else -ending)
    until(lambda: is_refused(url))


def test_dev_chooses_its_address(monkeypatch):
    def dry_run(*arguments):
        return bonnie("dev", "--dry-run", *arguments)

    assert "bonnie init" in dry_run().stderr
    bonnie("init")
    assert "loopback only" in dry_run("--addr", "0.0.0.0:8080").stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "Address already in use" in dry_run("--addr", f":{port}").stderr
        monkeypatch.setattr("bonnie.cli.dev.PORTS", [port, 0])
        assert int(re.search(r"at http://127\.0\.0\.1:(\d+)", dry_run().stdout)[1]) != port
    assert not Path(".bonnie").exists()


def test_only_source_restarts():
    for marker in ("data/journal.db", "venv/pyvenv.cfg"):
        Path(marker).parent.mkdir()
        Path(marker).touch()
    source = ["app.py", ".env", "config/agent/instructions.md", "skills/a/run.sh", "shop/tools.py"]
    data = ["notes.txt", "shop.db", "dev.log", "context/a.md", ".app.py.swp", "skills/a.md~"]
    data += [".git/a.py", ".bonnie/workspaces/a.py", "data/workspaces/run-1/a.py", "venv/lib/a.py"]
    assert [path for path in source + data if is_source(Path(path))] == source
