"""Signals and a failing disk, under real gunicorn."""

import resource
import shutil
import signal
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support import events_until, until

from bonnie.journal import Journal

APP = """
    import os, time
    from pathlib import Path
    from bonnie import Bonnie, tool
    from bonnie.testing import ScriptedModel, call, last_said

    def wait_for(name, stop=None):
        Path(f"{name}.{os.getpid()}.{time.time_ns()}.in").touch()
        while not Path(f"{name}.go").exists():
            stop.sleep(0.01) if stop else time.sleep(0.01)

    def work() -> str:
        wait_for("tool")
        return "worked"

    class Model(ScriptedModel):
        def complete(self, prompt, progress, stop):
            if last_said(prompt) == "think" and prompt.messages[-1].role == "user":
                wait_for("model", stop)
            return super().complete(prompt, progress, stop)

    def script(prompt):
        if prompt.messages[-1].role == "tool":
            return f"{prompt.messages[-1].text} in {os.getpid()}"
        return call("work") if last_said(prompt) in ("work", "think") else "hello"

    agent = Bonnie(model=Model(script), tools=[work], journal="disk/journal")
    app = agent.create_app()
"""
ASYNC = {"Prefer": "respond-async"}


def entered(name):
    """The process of each entry. They are empty files, which even a full disk takes."""
    return [int(path.name.split(".")[1]) for path in Path().glob(f"{name}.*.in")]


def release(*names):
    for name in names:
        Path(f"{name}.go").touch()


def saved(sql):
    with closing(Journal(Path("disk/journal"), create=False)) as journal, journal.read() as db:
        return [row[0] for row in db.all(sql)]


def test_standing_worker_resumes_when_it_gains_the_lock(gunicorn):
    release("tool")
    first, second = gunicorn(APP, "--threads", "8"), gunicorn(APP, "--threads", "8")
    run_id = first.start().begin("think")
    (owner,) = until(lambda: entered("model"))
    api = second.start()
    api.ok(f"/runs/{run_id}", {"text": "next", "turn_policy": "queue"}, headers=ASYNC)
    first.kill()
    release("model")
    until(lambda: saved("SELECT state FROM inputs") == ["done", "done"])
    (heir,) = set(second.owner_pids()) - {owner}
    assert [text for _, text in api.history(run_id)] == [
        *("think", "work", "worked", f"worked in {heir}"),
        *("next", "hello"),
    ]


@pytest.mark.parametrize("victim", ["master", "orphan"])
def test_stopping_worker_ends_streams_finishes_the_tool_and_hands_over(gunicorn, victim):
    first, second = gunicorn(APP, "--threads", "8"), gunicorn(APP, "--threads", "8")
    old = first.start()
    working, thinking = old.begin("work"), old.begin("think")
    (owner,) = until(lambda: entered("model") and entered("tool"))
    new = second.start()
    with old.stream(working) as events:
        first.process.send_signal(signal.SIGTERM if victim == "master" else signal.SIGKILL)
        assert "completed" not in [each.get("state") for each in events]
    until(lambda: len(entered("model")) == 2)  # the new leader has taken up the turn that was dropped
    queued = new.begin("hi")
    assert new.settled(queued)["response"] == "hello", "one slow tool holds up no other run"
    assert (new.run(working)["state"], entered("tool")) == ("running", [owner]), "nor runs in two processes"
    release("tool", "model")
    replies = [new.settled(run_id)["response"] for run_id in (working, thinking, queued)]
    (heir,) = until(lambda: set(second.owner_pids()) - {owner})  # a replica runs turns before it leads
    assert replies == [f"worked in {heir}", f"worked in {heir}", "hello"]
    assert sorted(entered("tool")) == sorted([owner, heir]) != [owner, owner]
    assert first.process.wait(60) == (0 if victim == "master" else -signal.SIGKILL)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP])
def test_tool_that_outlasts_the_grace_period_is_uncertain(gunicorn, stop):
    server = gunicorn(APP, "--threads", "8", "--graceful-timeout", "1")
    api = server.start()
    run_id = api.begin("work")
    until(lambda: entered("tool"))
    server.process.send_signal(stop)
    if stop == signal.SIGTERM:
        server.process.wait(60)
        api = server.start()
    until(lambda: len(server.owner_pids()) == 2)
    assert api.settled(run_id)["suspend"]["kind"] == "uncertain"
    assert len(entered("tool")) == 1


def test_clean_stops_are_not_counted_as_deaths(gunicorn):
    server = gunicorn(APP, "--threads", "8", "--preload")
    api = server.start()
    run_id = api.begin("think")
    for life in range(1, 5):
        until(lambda life=life: len(entered("model")) == life)
        server.process.send_signal(signal.SIGHUP)
    until(lambda: len(entered("model")) == 5)
    release("model", "tool")
    assert api.settled(run_id)["state"] == "completed"


@contextmanager
def failing_writes(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


@contextmanager
def full_disk(pid):
    filler = Path(f"/proc/{pid}/root{Path.cwd()}/disk/filler")
    with pytest.raises(OSError, match="No space left"):
        filler.write_bytes(bytes(8 << 20))
    yield
    filler.unlink()


def on_a_small_disk(server):
    prefix = ["bwrap", "--dev-bind", "/", "/", "--size", str(4 << 20), "--tmpfs", str(Path.cwd() / "disk")]
    if not shutil.which("bwrap") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a small disk needs a working bubblewrap: apt-get install bubblewrap")
    server.command = [*prefix, *server.command]


@pytest.mark.parametrize("fault", [failing_writes, full_disk])
@pytest.mark.sqlite_only
def test_failing_journal_refuses_holds_work_and_recovers(gunicorn, fault):
    server = gunicorn(APP, "--threads", "8")
    if fault is full_disk:
        on_a_small_disk(server)
    api = server.start()
    working, thinking = api.begin("work"), api.begin("think")
    (pid,) = until(lambda: entered("model") and entered("tool"))
    with fault(pid), api.stream(thinking) as events:
        release("model", "tool")
        next(each for each in events if each["type"] == "tool_call")  # the model has asked for it
        for path in ("/runs", f"/runs/{working}", f"/runs/{working}/submissions", f"/runs/{thinking}/cancel"):
            refused = api.post(path, {"text": "refused"}, headers=ASYNC)
            assert (refused.status_code, refused.headers.get("Retry-After")) == (503, "2"), path
        assert [run["state"] for run in api.ok("/runs")["runs"]] == ["running", "running"]
        assert len(entered("tool")) == 1, "no tool runs whose start was not saved"
    for run_id, text in ((working, "work"), (thinking, "think")):
        assert api.settled(run_id)["state"] == "completed"
        assert [text for _, text in api.history(run_id)] == [text, "work", "worked", f"worked in {pid}"]
    assert api.say("hi")["response"] == "hello"
    assert (len(api.ok("/runs")["runs"]), entered("tool"), server.owner_pids()) == (3, [pid, pid], [pid])


@contextmanager
def foreign_lock():
    with closing(sqlite3.connect("disk/journal/journal.db", timeout=30, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@pytest.mark.sqlite_only
def test_short_foreign_lock_fails_nothing(gunicorn):
    api = gunicorn(APP, "--threads", "8").start()
    run_id = api.begin("work")
    until(lambda: entered("tool"))
    with ThreadPoolExecutor() as pool, api.stream(run_id) as events:
        with foreign_lock():
            release("tool")
            next(each for each in events if each["type"] == "tool_result")
            other = pool.submit(api.say, "hi")
            assert api.run(run_id)["state"] == "running"
        assert other.result()["response"] == "hello"
        assert "failed" not in [each.get("state") for each in events_until(events, "completed")]


@pytest.mark.sqlite_only
def test_long_foreign_lock_refuses_input_and_fails_no_run(gunicorn):
    source = APP + "    import bonnie.store.sqlite; bonnie.store.sqlite.BUSY_SECONDS = 0.1\n"
    server = gunicorn(source, "--threads", "8")
    api = server.start()
    run_id = api.begin("work")
    until(lambda: entered("tool"))
    with foreign_lock():
        release("tool")
        until(lambda: "waits for the journal" in server.log)
        assert api.post("/runs", {"text": "hi"}).status_code == 503
    assert api.settled(run_id)["response"].startswith("worked")
    assert len(entered("tool")) == 1
