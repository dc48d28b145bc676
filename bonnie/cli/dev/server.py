"""The process that `bonnie dev` starts. Its lifeline is a socket whose other end `bonnie dev` holds."""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from bonnie.cli.server import Server
from bonnie.threads import spawn

_HEALTH = "/bonnie/v1/health"
_FIXED = {"workers": 1, "preload_app": False, "reload": False, "pidfile": None, "errorlog": "-"}


class DevServer(Server):
    def __init__(self, lifeline: socket.socket, flags: dict[str, Any]) -> None:
        self._lifeline = lifeline
        self._master = os.getpid()
        super().__init__(_FIXED | flags)

    def load(self) -> Any:
        spawn("lifeline", self._stop_when_orphaned)
        app = super().load()
        rules = app.url_map.iter_rules() if hasattr(app, "url_map") else ()
        paths = {rule.rule: rule.endpoint for rule in rules}
        news = {
            "prefix": next((path.removesuffix(_HEALTH) for path in paths if path.endswith(_HEALTH)), ""),
            "console": min((path for path in paths if ".console." in paths[path]), key=len, default=""),
        }
        self._lifeline.sendall(f"{json.dumps(news)}\n".encode())
        return app

    def _stop_when_orphaned(self) -> None:
        with suppress(OSError):
            self._lifeline.recv(1)
        if os.getppid() == self._master:
            os.kill(self._master, signal.SIGTERM)


if __name__ == "__main__":
    DevServer(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2])).run()
