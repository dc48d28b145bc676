"""One run's hung or deadly tool, and a crowd of streams, hold up nobody else under real gunicorn."""

import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import requests
from support import until

APP = """
    import ctypes, os, resource, time
    from pathlib import Path
    from bonnie import Bonnie, tool
    from bonnie.testing import ScriptedModel, call, last_said

    @tool(on_crash="retry")
    def hang() -> str:
        Path(f"hang.{os.getpid()}.in").touch()
        while not Path("hang.go").exists():
            time.sleep(0.01)
        return "released"

    def segfault() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)

    def leave() -> None:
        os._exit(1)  # gunicorn takes 3 and 4 for a worker that cannot boot, and halts

    def script(prompt):
        if prompt.messages[-1].role == "tool":
            return prompt.messages[-1].text
        return str(os.getpid()) if last_said(prompt) == "hi" else call(last_said(prompt))

    app = Bonnie(model=ScriptedModel(script), tools=[hang, segfault, leave]).create_app()
"""


def hung():
    return sorted(path.name.split(".")[1] for path in Path().glob("hang.*.in"))


def answered_by(api):
    """The process that answers a new conversation. Nothing, if a worker that is leaving hangs up."""
    try:
        return api.post("/runs", {"text": "hi"}).json().get("response")
    except requests.ConnectionError:
        return None


def test_others_go_on_beside_a_hung_retry_tool_through_two_reloads(gunicorn):
    server = gunicorn(APP, "--threads", "8", "--graceful-timeout", "1")
    api = server.start()
    run_id = api.begin("hang")
    for attempt in (1, 2, 3):
        until(lambda attempt=attempt: len(hung()) == attempt)
        assert until(lambda: answered_by(api)) in hung()
        if attempt < 3:
            server.process.send_signal(signal.SIGHUP)
    Path("hang.go").touch()
    assert api.settled(run_id)["response"] == "released"


def test_only_its_own_run_waits_for_a_worker_that_has_served_its_requests(gunicorn):
    api = gunicorn(APP, "--threads", "8", "--workers", "2", "--max-requests", "6").start()
    run_id = api.begin("hang")
    [slow_worker] = until(hung)
    until(lambda: answered_by(api) not in (None, slow_worker))
    assert hung() == [slow_worker]
    Path("hang.go").touch()
    until(lambda: answered_by(api))
    assert api.settled(run_id)["response"] == "released"


@pytest.mark.parametrize("name", ["segfault", "leave"])
def test_a_tool_that_ends_its_process_is_put_to_a_person(gunicorn, name):
    server = gunicorn(APP, "--threads", "8")
    api = server.start()
    with suppress(requests.ConnectionError):  # it may die before it acknowledges
        api.begin(name)
    until(lambda: len(server.owner_pids()) == 2)
    [run] = api.ok("/runs")["runs"]
    assert api.settled(run["run_id"])["suspend"]["kind"] == "uncertain"
    assert answered_by(api)


def test_400_streams_leave_room_for_other_requests(gunicorn):
    api = gunicorn(APP, "--threads", "512").start()
    run_id = api.say("hi")["run_id"]
    with ExitStack() as streams:
        opened = [streams.enter_context(api.get(f"/runs/{run_id}/stream", stream=True)) for _ in range(400)]
        assert [each.status_code for each in opened] == [200] * 256 + [503] * 144
        assert api.get("/health").status_code == 200 and answered_by(api)
