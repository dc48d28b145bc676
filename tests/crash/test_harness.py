"""The harness can fail: each of its checks is shown a fault of the kind that it is there to catch."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import crash_support
import planted_faults
import pytest
from databases import stored_bytes
from support import ROOT

from bonnie import Bonnie, ConfigError, tool
from bonnie.testing import BrokenPromise, ScriptedModel, effect, sweep


@pytest.fixture(autouse=True)
def keep_failures_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@tool(on_crash="retry")
def charge(what: str) -> None:
    effect(f"charge {what}")


def faulty_agent(journal, fault=""):
    if fault:
        getattr(planted_faults, fault)()
    return crash_support.make_agent(journal, tools=[charge])


def saying(text):
    return lambda server: server.wait(server.send(text))


def test_tool_wrongly_declared_safe_to_repeat_is_caught():
    with pytest.raises(BrokenPromise, match="the effect 'charge 7' happened 2 times") as caught:
        sweep(faulty_agent, saying("charge 7"))
    point, folder = re.search(r"only='(.+?)'.* are in (.+)", str(caught.value), re.DOTALL).groups()
    assert stored_bytes(Path(folder) / "journal")
    with pytest.raises(BrokenPromise, match="happened 2 times"):
        sweep(faulty_agent, saying("charge 7"), only=point)
    assert sweep(faulty_agent, saying("charge 7"), only=point.replace("before", "after")).kills == 1


@pytest.mark.parametrize(
    ("fault", "text", "finding"),
    [
        ("fail_on_recovery", "pay 1", "lost: work failed that succeeds without a kill"),
        ("repeat_blindly", "pay 1", r"repeated: pay\(.*\) ran 2 times"),
        ("change_the_key", "book 1", "ran again under another idempotency key"),
        ("skip_approval", "refund 1", "unapproved: refund"),
    ],
)
@pytest.mark.gate
def test_faulty_runner_is_caught(fault, text, finding):
    with pytest.raises(BrokenPromise, match=finding):
        sweep(partial(faulty_agent, fault=fault), saying(text))


def test_stuck_run_is_caught(crash_server):
    server = crash_server(partial(faulty_agent, fault="never_resume"))
    run_id = server.send("think first")
    server.reached("first")
    server.kill()
    server.release("first")
    server.get("/bonnie/v1/health")
    server.seconds = 0.5
    with pytest.raises(AssertionError, match=f"stuck: .*the run {run_id} is running"):
        server.check()


def test_redelivery_that_runs_twice_is_caught():
    def scenario(server):
        run_id = server.post("/bonnie/v1/addresses/desk").json()["run_id"]
        server.post(f"/bonnie/v1/runs/{run_id}/submissions", json={"text": "say hi", "request_id": "1"})
        server.expect("say hi")

    with pytest.raises(BrokenPromise, match="'say hi' was acknowledged 1 times and saved 2 times"):
        sweep(partial(faulty_agent, fault="forget_keys"), scenario)


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        ("DELETE FROM inputs", "lost: 'pay 1' was acknowledged 1 times and saved 0"),
        ("UPDATE records SET type = 'x' WHERE type = 'message'", "lost: .* never reached the history"),
        ("UPDATE records SET type = 'x' WHERE type = 'response'", "lost: 'pay 1' has no answer"),
        (
            "UPDATE records SET type = 'response', data = '{\"reply\":5}' WHERE type = 'state'",
            "repeated: .* answered again",
        ),
        ("UPDATE records SET type = 'x' WHERE type = 'result'", "invalid history: .* has no result"),
        ("UPDATE records SET type = 'x' WHERE type = 'started'", "unrecorded: pay"),
        ("DELETE FROM records WHERE seq = 3", "unsound: .* gap"),
        (
            "UPDATE inputs SET body = json_set(body, '$.reply_to', 'x')",
            "lost: no reply to 'pay 1' was queued",
        ),
        (
            "PRAGMA writable_schema = ON;"
            " UPDATE sqlite_master SET sql = replace(sql, '(state)', '(title)') WHERE name = 'runs_by_state'",
            "unsound: .*runs_by_state",
        ),
    ],
)
@pytest.mark.sqlite_only
def test_damaged_journal_is_caught(crash_server, damage, finding):
    server = crash_server(faulty_agent)
    server.wait(server.send("pay 1"))
    with closing(sqlite3.connect(server.journal / "journal.db")) as db:
        db.executescript(damage)
    with pytest.raises(AssertionError, match=finding):
        server.check()


def test_scenarios_own_assertion_names_the_kill_point():
    def scenario(server):
        server.wait(server.send("say hi"))
        assert server.lives == 1

    with pytest.raises(BrokenPromise, match="With a kill before commit 1"):
        sweep(faulty_agent, scenario)


def raising(journal):
    raise RuntimeError("no bank today")


def own_journal(journal):
    return Bonnie(journal="precious", model=ScriptedModel("Hello."))


def test_factory_mistakes_are_named():
    with pytest.raises(ConfigError, match="top of a module"):
        sweep(lambda journal: None, saying("hi"))
    with pytest.raises(ConfigError, match="plain values"):
        sweep(partial(faulty_agent, fault=sys.stdout), saying("hi"))
    with pytest.raises(ConfigError, match="not a kill point"):
        sweep(faulty_agent, saying("hi"), only="3")
    with pytest.raises(ConfigError, match="no commit 99"):
        sweep(faulty_agent, saying("say hi"), only="after 99")
    with pytest.raises(BrokenPromise, match="no bank today"):
        sweep(raising, saying("hi"))
    with pytest.raises(BrokenPromise, match="journal=journal"):
        sweep(own_journal, saying("hi"))
    assert not Path("precious").exists()


def test_importing_is_light():
    code = "import sys, bonnie.testing; print({'pytest', 'flask', 'requests', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_examples_in_the_docs_pass_in_a_users_project():
    conftest, *examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL
    )
    Path("conftest.py").write_text(conftest)
    Path("test_mine.py").write_text("\n\n".join(examples))
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp=tmp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert f"{''.join(examples).count('def test_')} passed" in result.stdout
