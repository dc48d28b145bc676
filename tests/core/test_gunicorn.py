import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import events_until, until

APP = """
    import os, time
    from pathlib import Path
    from bonnie import Bonnie
    from bonnie.testing import ScriptedModel, call, last_said

    def hold() -> str:
        with open("entered", "a") as file:
            print(os.getpid(), file=file)
        while not Path("release").exists():
            time.sleep(0.01)
        return "held"

    def script(prompt):
        if prompt.messages[-1].role == "tool":
            return "got " + prompt.messages[-1].text
        calls = {"ask": call("ask_human", question="Which floor?"), "hold": call("hold")}
        return calls.get(last_said(prompt), f"pid {os.getpid()}")

    agent = Bonnie(model=ScriptedModel(script), tools=[hold])
    app = agent.create_app()
"""


def entered():
    return Path("entered").read_text().split() if Path("entered").exists() else []


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("arguments", [("-w", "4"), ("-w", "3", "--preload")])
@pytest.mark.sqlite_only
def test_any_worker_serves_and_one_executes(gunicorn, arguments):
    server = gunicorn(APP, "--threads", "8", *arguments)
    api = server.start()
    replies = {api.say("hi")["response"] for _ in range(20)}
    assert replies == {f"pid {pid}" for pid in server.owner_pids()}
    assert server.owner_pids() != [server.process.pid]
    assert len(replies) == 1


@pytest.mark.gate
def test_question_survives_a_kill(gunicorn):
    server = gunicorn(APP, "--threads", "8")
    run_id = server.start().say("ask")["run_id"]
    server.kill()
    api = server.start()
    assert api.run(run_id)["suspend"]["prompt"] == "Which floor?"
    assert api.answer(run_id, "Second")["response"] == "got Second"
    with api.stream(run_id) as events:
        saved = [each for each in events_until(events, "completed") if each["type"].startswith("run_")]
    assert [each.get("state", each["type"]) for each in saved] == [
        *("pending", "run_turn", "running", "run_suspend", "waiting"),
        *("run_resume", "run_turn", "running", "run_response", "completed"),
    ]


@pytest.mark.gate
@pytest.mark.sqlite_only
def test_another_worker_takes_over_a_killed_owner(gunicorn):
    server = gunicorn(APP, "--threads", "8", "-w", "2")
    api = server.start()
    run_id = api.begin("hold")
    os.kill(int(until(entered)[0]), signal.SIGKILL)
    until(lambda: len(server.owner_pids()) == 2)
    assert api.settled(run_id)["suspend"]["kind"] == "uncertain"
    assert len(entered()) == 1


@pytest.mark.gate
def test_reload_ends_streams_and_lets_the_tool_finish(gunicorn):
    server = gunicorn(APP, "--threads", "8")
    api = server.start()
    run_id = api.begin("hold")
    until(entered)
    with api.stream(run_id) as events:
        server.process.send_signal(signal.SIGHUP)
        assert "completed" not in [each.get("state") for each in events]
    assert len(server.owner_pids()) == 1, "the lock is kept while the tool runs"
    Path("release").touch()
    until(lambda: api.run(run_id).get("response") == "got held")
    assert len(entered()) == 1
    assert len(set(server.owner_pids())) == 2


def test_orphaned_worker_stops(gunicorn):
    server = gunicorn(APP, "--threads", "8")
    api = server.start()
    with api.stream(api.say("hi")["run_id"]) as events:
        server.process.kill()
        list(events)
    until(lambda: not is_alive(server.owner_pids()[0]))


def test_streams_leave_threads_for_other_requests(gunicorn):
    api = gunicorn(APP, "--threads", "4").start()
    run_id = api.say("hi")["run_id"]
    with ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(api.stream(run_id))
        refused = api.get(f"/runs/{run_id}/stream")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")
        assert api.say("hi")["state"] == "completed"
    until(lambda: api.request("HEAD", f"/runs/{run_id}/stream").status_code == 200)


def test_single_threaded_worker_warns_and_refuses_streams(gunicorn):
    server = gunicorn(APP)
    api = server.start()
    refused = api.get(f"/runs/{api.say('hi')['run_id']}/stream")
    assert refused.status_code == 503
    assert "--threads" in refused.json()["error"]
    assert server.log.count("--threads") == 1


def test_body_cut_off_is_a_bad_request(gunicorn):
    server = gunicorn(APP, "--threads", "8")
    api = server.start()
    with socket.create_connection(("127.0.0.1", int(server.url.rsplit(":")[-1]))) as connection:
        connection.sendall(
            b'POST /bonnie/v1/runs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{"text":"hi"}'
        )
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").readline().split()[1] == b"400"
    assert api.ok("/runs") == {"runs": []}


@pytest.mark.parametrize("arguments", [(), ("--preload",)])
@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (("tools=[hold]", "tools=[hold, hold]"), "Two tools are named hold"),
        (("def hold()", "def hold(x)"), "no type for its parameter x"),
        (("tools=[hold]", "journal='app.py/journal'"), "Set BONNIE_JOURNAL to a writable folder"),
    ],
)
@pytest.mark.sqlite_only
def test_set_up_mistake_stops_start_up_with_one_line(gunicorn, arguments, change, advice):
    server = gunicorn(APP.replace(*change), "--threads", "8", *arguments)
    server.launch()
    assert server.process.wait(60) != 0
    assert server.log.count(advice) == 1
    assert "Traceback" not in server.log
