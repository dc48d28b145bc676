"""Decides who a request is from."""

import os
import threading
from dataclasses import dataclass, field

from flask import Request, current_app

from bonnie.api import Caller
from bonnie.auth import BRIDGE_KEY, Authenticator, is_direct_local
from bonnie.errors import Unauthenticated
from bonnie.values import ANONYMOUS, Principal
from bonnie.views.api.streams import hang_up_check

DEV_VARIABLE = "BONNIE_DEV_ROOT"  # set by `bonnie dev`


@dataclass(frozen=True)
class Bridge:
    """What another transport attaches to a request that it passes into the views."""

    channel: str
    authenticator: Authenticator
    turn_policy: str = ""
    abandoned: threading.Event = field(default_factory=threading.Event)


@dataclass
class Access:
    authenticator: Authenticator | None
    has_webhooks: bool = False
    has_local_commands: bool = False  # which would pass for local callers, and could approve themselves

    def caller(self, request: Request) -> Caller:
        bridge: Bridge | None = request.environ.get(BRIDGE_KEY)
        if bridge is not None:
            return Caller(
                _proved(bridge.authenticator, request), bridge.channel, abandoned=bridge.abandoned.is_set
            )
        if self.authenticator is not None:
            return Caller(_proved(self.authenticator, request), abandoned=hang_up_check())
        if not is_direct_local(request):
            raise Unauthenticated(
                "This API is open only to direct local callers. Set BONNIE_API_TOKEN on the server,"
                " and send it as a bearer token."
            )
        if self.may_be_proxied and not is_development():
            raise Unauthenticated(
                "With a webhook channel or inside a host application, this API needs an authenticator."
                " Set BONNIE_API_TOKEN on the server, and send it as a bearer token."
            )
        if self.has_local_commands and not is_development():
            raise Unauthenticated(
                "The agent's shell can reach this API, so it needs an authenticator."
                " Set BONNIE_API_TOKEN on the server, and send it as a bearer token."
            )
        return Caller(ANONYMOUS, abandoned=hang_up_check())

    @property
    def may_be_proxied(self) -> bool:
        """A bare reverse proxy looks local, and these set-ups are likely to have one."""
        return self.has_webhooks or not current_app.extensions.get("bonnie.standalone")


def is_development() -> bool:
    return bool(current_app.debug or current_app.testing or os.environ.get(DEV_VARIABLE))


def _proved(authenticator: Authenticator, request: Request) -> Principal:
    principal = authenticator(request)
    if not isinstance(principal, Principal):
        raise Unauthenticated("The caller is not known.")
    return principal
