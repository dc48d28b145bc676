"""Callers who wait, or read slowly, leave threads for everyone else."""

import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from support import until

from bonnie import Client

APP = """
    import time
    from pathlib import Path
    from bonnie import Bonnie
    from bonnie.testing import ScriptedModel, last_said

    def script(prompt):
        while last_said(prompt) == "hold" and not Path("release").exists():
            time.sleep(0.01)
        return "x" * 8_000_000 if last_said(prompt) == "long" else "done"

    app = Bonnie(model=ScriptedModel(script)).create_app()
"""


def ask_and_never_read(api, stack, path):
    connection = stack.enter_context(socket.socket())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", urlsplit(api.url).port))
    connection.sendall(f"GET /bonnie/v1{path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())


def test_waiting_callers_leave_threads_and_free_theirs_by_hanging_up(gunicorn):
    api = gunicorn(APP, "--threads", "8").start()
    run_id = api.begin("hold")

    def is_full():
        return "Retry-After" in api.get(f"/runs/{run_id}?wait=0").headers

    with ExitStack() as callers:
        for _ in range(16):
            ask_and_never_read(api, callers, f"/runs/{run_id}?wait=300")
        until(is_full)
        assert api.get("/health").status_code == 200
        assert api.get(f"/runs/{run_id}/stream").status_code == 503
        assert api.post(f"/runs/{run_id}/clear").status_code == 503
        accepted = api.post("/runs", {"text": "hold"})
        assert accepted.status_code == 202
        with Client(api.url) as client:
            assert client.start("hello").response == "done"
    until(lambda: not is_full())
    Path("release").touch()
    assert api.settled(run_id)["response"] == "done"
    assert api.settled(accepted.headers["Location"].rpartition("/")[2])["response"] == "done"


def test_slow_readers_of_a_large_reply_leave_a_thread(gunicorn):
    api = gunicorn(APP, "--threads", "4").start()
    run = api.say("long")
    assert len(run["response"]) == 8_000_000
    path = f"/runs/{run['run_id']}"
    with ExitStack() as readers:
        for _ in range(6):
            ask_and_never_read(api, readers, path)
        until(lambda: api.get(path).status_code == 503)
        assert api.get("/health").status_code == 200
    until(lambda: api.get(path).status_code == 200)
