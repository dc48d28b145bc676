"""Installs, starts and measures each contestant. CPU time is read through Linux's process clocks."""

import http.client
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from contestants import workload

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / ".cache" / "bench"
BIN = Path(sys.executable).parent
OPENAI = "openai==3.76.1"
PEERS = {
    "agno": ["agno==3.1.10", OPENAI, "sqlalchemy[asyncio]==2.1.10"],
    "langgraph": [
        "langgraph==1.3.6",
        "langchain==1.7.1",
        "langchain-openai==1.8.11",
        "langgraph-checkpoint-sqlite==3.1.2",
        OPENAI,
    ],
}
AGENTOS = [
    *PEERS["agno"],
    "agno[os]",
    "aiosqlite==0.22.1",
    "psycopg[binary]==3.3.11",
    "uvicorn[standard]==0.58.0",
]
# No contestant sees the caller's keys, proxies or settings.
ENVIRONMENT = {name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ}


def install(peer):
    """Each peer has an environment of its own, with its bytecode compiled."""
    folder, packages = CACHE / peer, PEERS.get(peer, AGENTOS)
    mark = folder / "installed"
    if not mark.exists() or mark.read_text() != str(packages):
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([BIN / "uv", "venv", "-q", "--clear", "--python", sys.executable, folder], check=True)
        command = [
            BIN / "uv",
            "pip",
            "install",
            "-q",
            "--compile-bytecode",
            "--python",
            folder / "bin/python",
        ]
        subprocess.run([*command, *packages], check=True)
        mark.write_text(str(packages))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def instant_model(deltas=1):
    with subprocess.Popen(
        [sys.executable, HERE / "instant_model.py", str(deltas)], stdout=subprocess.PIPE
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.terminate()


@contextmanager
def started(name, model_url):
    """A contestant with an empty database, on the checkout's disk so that its syncs are real."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, open(Path(folder, "log"), "w") as log:
        contestant = (Peer if name in PEERS else Server)(name, Path(folder), model_url, log)
        with contestant.process:
            try:
                yield contestant
            except Exception:
                print(Path(folder, "log").read_text()[-3000:], file=sys.stderr)
                raise
            finally:
                contestant.stop()


class Contestant:
    process: subprocess.Popen
    database: Path

    def cpu_seconds(self):
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        # The clock that clock_getcpuclockid(3) gives, which Python does not wrap.
        return sum(time.clock_gettime(~each << 3 | 2) for each in [pid, *map(int, children)])

    def database_bytes(self):
        """With what is committed in the write-ahead log counted once."""
        with closing(sqlite3.connect(self.database)) as db:
            return db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]

    def stop(self):
        self.process.terminate()


class Peer(Contestant):
    def __init__(self, name, folder, model_url, log):
        self.database = folder / "peer.db"
        command = [CACHE / name / "bin/python", HERE / "peer.py", name, model_url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self.process = subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **pipes)

    def do(self, work, *arguments):
        print(json.dumps([work, *arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


class Server(Contestant):
    """`bonnie serve` with its defaults, called over HTTP."""

    def __init__(self, name, folder, model_url, log):
        self.database = folder / ".bonnie" / "journal.db"
        shutil.copy(HERE / "bonnie_app.py", folder / "app.py")
        self.port = free_port()
        command = [BIN / "bonnie", "serve", "--addr", f"127.0.0.1:{self.port}"]
        environment = ENVIRONMENT | {"MODEL_URL": model_url}
        self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        self._clients = threading.local()

    def do(self, work, *arguments):
        self._clients = threading.local()  # the server closes connections that have lain idle
        return getattr(workload, work)(self._say, *arguments)

    def _say(self, conversation, text):
        if not (connection := getattr(self._clients, "connection", None)):
            connection = self._clients.connection = self._connect()
        body = json.dumps({"address": conversation, "text": text}).encode()
        connection.request("POST", "/bonnie/v1/runs", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        return reply.get("response", reply)

    def _connect(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        while self.process.poll() is None:
            try:
                connection.connect()
                return connection
            except ConnectionRefusedError:
                time.sleep(0.005)
        raise RuntimeError("bonnie serve has ended")
