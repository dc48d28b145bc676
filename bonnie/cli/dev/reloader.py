"""Keeps a development server running on the newest code.

The listening socket belongs to this process, so a request made during a restart waits and is served.
"""

import importlib.util
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

import watchfiles

from bonnie.cli.terminal import printable
from bonnie.threads import spawn

SOURCE_SUFFIXES = (".py", ".md", ".toml", ".yaml", ".yml")
PASSED_OVER = ("context", "__pycache__", "node_modules")
# What gunicorn adds to the reason for a failed start.
_BOOT_NOISE = re.compile(
    r"\[ERROR\] (Worker \(pid:\d+\) exited with code 3|Shutting down|Reason: Worker failed)"
)


def is_source(path: Path) -> bool:
    """Whether an edit to this path, below the current folder, changes the agent. Data files do not."""
    for folder in path.parents[:-1]:
        is_generated = (folder / "journal.db").exists() or (folder / "pyvenv.cfg").exists()
        is_context = folder.name in PASSED_OVER and not (folder / "__init__.py").exists()
        if folder.name.startswith(".") or is_generated or is_context:
            return False
    if path.name.startswith((".", "#")) or path.name.endswith("~"):  # an editor's own files
        return path.name == ".env"
    return path.suffix in SOURCE_SUFFIXES or "skills" in path.parts[:-1]


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal has closed
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)


class Reloader:
    def __init__(
        self,
        listener: socket.socket,
        variables: dict[str, str],
        shutdown_timeout: float | None,
        *,
        is_quiet: bool,
    ) -> None:
        self._listener = listener
        host, port = listener.getsockname()[:2]
        self.origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._environment = {**os.environ, **variables, "PYTHONUNBUFFERED": "1"}
        self._flags: dict[str, Any] = {"bind": f"fd://{listener.fileno()}", "loglevel": "warning"}
        if shutdown_timeout is not None:
            self._flags["graceful_timeout"] = math.ceil(shutdown_timeout)
        self._is_quiet = is_quiet
        self._server: subprocess.Popen[str] | None = None
        self._stand_in: ThreadingHTTPServer | None = None
        self._stopping = threading.Event()
        self._has_settled = threading.Event()  # a server has loaded, or none ever will
        self._url = ""

    def __enter__(self) -> Self:
        self._thread = spawn("reloader", self._watch)
        return self

    def __exit__(self, *raised: object) -> None:
        self._stopping.set()
        try:
            self._thread.join()
        except KeyboardInterrupt:  # who presses it twice will not wait for a tool
            self._kill()

    def wait_for_url(self) -> str:
        """The agent's URL, once it has loaded for the first time."""
        self._has_settled.wait()
        return self._url or self.origin

    def _watch(self) -> None:
        root = Path.cwd()
        edits = watchfiles.watch(
            root,
            watch_filter=lambda change, path: is_source(Path(path).relative_to(root)),
            stop_event=self._stopping,
            yield_on_timeout=True,
            rust_timeout=100,
            ignore_permission_denied=True,
        )
        try:
            # The first start comes from inside the loop, so that no edit falls before the watch.
            for changes in edits:
                if changes or self._server is None:
                    self._restart(sorted({Path(path).relative_to(root) for _, path in changes}))
                elif self._server.poll() is not None and self._stand_in is None:
                    self._stop()
                    self._stand_in = _refuse_requests(self._listener)
                    _say("The agent is not running. Save a fix and it starts again.")
        except OSError as error:
            _say(f"Edits cannot be watched: {error}")
            os.kill(os.getpid(), signal.SIGTERM)
        finally:
            self._stop()
            self._has_settled.set()

    def _restart(self, edited: list[Path]) -> None:
        if edited:
            _say(f"{edited[0]} changed. Restarting.")
        self._stop()
        for path in edited:  # a second edit within a second, of the same length, would run the first
            with suppress(OSError):
                os.unlink(importlib.util.cache_from_source(path))
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "bonnie.cli.dev.server",
                    str(theirs.fileno()),
                    json.dumps(self._flags),
                ],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=(self._listener.fileno(), theirs.fileno()),
                start_new_session=True,  # Ctrl-C is for the chat
            )
        log = self._server.stdout or ()
        self._relay = spawn("server-log", lambda: self._show(log))
        spawn("server-ready", self._announce)

    def _show(self, log: Iterable[str]) -> None:
        for line in log:
            if not (_BOOT_NOISE.search(line) or (self._is_quiet and "] [INFO] " in line)):
                _say(line.rstrip("\n"))

    def _announce(self) -> None:
        with suppress(OSError, ValueError), self._lifeline.makefile() as news:
            paths = json.loads(news.readline())
            self._url = self.origin + paths["prefix"]
            console = f" Console: {self.origin}{paths['console']}" if paths["console"] else ""
            _say(f"Serving at {self._url}/bonnie/v1.{console}")
            self._has_settled.set()

    def _stop(self) -> None:
        if self._stand_in is not None:
            self._stand_in.shutdown()
            self._stand_in = None
        if self._server is not None:
            self._server.terminate()
            try:
                self._server.wait(2)
            except subprocess.TimeoutExpired:
                _say("Waiting for the running tools to end.")
                self._server.wait()
            self._relay.join(1)
            self._lifeline.close()

    def _kill(self) -> None:
        if self._server is not None and self._server.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._server.pid, signal.SIGKILL)


class _Refusal(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length") or 0))
        error = {"error": "The agent did not load. `bonnie dev` shows why.", "code": "unavailable"}
        self.send_response(503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "2")
        self.end_headers()
        self.wfile.write(f"{json.dumps(error)}\n".encode())

    do_POST = do_DELETE = do_GET

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def _refuse_requests(listener: socket.socket) -> ThreadingHTTPServer:
    """Answers while the agent is broken, when callers would otherwise hang."""
    server = ThreadingHTTPServer(listener.getsockname(), _Refusal, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    spawn("stand-in", lambda: server.serve_forever(0.05))
    return server
