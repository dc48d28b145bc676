"""Passes a request from NATS into the run API's own views, and into nothing else."""

import threading
from typing import Any

from flask import Flask
from werkzeug.test import TestResponse

from bonnie.auth import BRIDGE_KEY, Authenticator
from bonnie.nats.api.frames import Request
from bonnie.values import Principal
from bonnie.views.access import Bridge
from bonnie.views.routing import MountContext, api_blueprint
from bonnie.views.tracing import continue_traces


class Views:
    """An application of its own, so no webhook, console page or route of the host can be reached."""

    def __init__(
        self, mount_context: MountContext, channel: str, authenticator: Authenticator, turn_policy: str
    ) -> None:
        self._setup = mount_context.runtime.config
        self._channel, self._authenticator, self._turn_policy = channel, authenticator, turn_policy
        self._app = Flask("bonnie.nats", static_folder=None)
        continue_traces(self._app)
        self._app.register_blueprint(api_blueprint(mount_context))

    def open(self, request: Request, abandoned: threading.Event) -> TestResponse:
        """Blocks until the view returns. A stream's body is still to be read, and must be closed."""
        # WSGI carries a header's bytes as Latin-1.
        headers = [
            (name, value.encode().decode("latin-1"))
            for name, values in request.headers.items()
            for value in values
        ]
        bridge = Bridge(self._channel, self._authenticate, self._turn_policy, abandoned)
        client = self._app.test_client(use_cookies=False)
        client.environ_base.clear()  # it would claim a loopback peer
        return client.open(
            request.path,
            base_url="http://nats.invalid",
            method=request.method,
            headers=headers,
            data=request.body,
            environ_overrides={BRIDGE_KEY: bridge},
            buffered=not request.streamed_run,
        )

    def _authenticate(self, request: Any) -> Principal:
        principal: Principal = self._setup.call_user_code(self._authenticator, request._get_current_object())
        return principal
