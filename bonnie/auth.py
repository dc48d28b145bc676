"""Who is calling, and what they may do."""

import hmac
import ipaddress
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from bonnie.errors import ConfigError, Unauthenticated
from bonnie.redaction import register_secret
from bonnie.values import ANONYMOUS, Principal, Run

if TYPE_CHECKING:
    from werkzeug import Request

Authenticator = Callable[["Request"], Principal]
Authorize = Callable[[Principal, str, Run | None], bool]

# A WSGI key that no header can set. A transport that bridges requests in puts its `Bridge` here.
BRIDGE_KEY = "bonnie.bridge"

_FORWARDING = ("HTTP_FORWARDED", "HTTP_X_FORWARDED_", "HTTP_X_REAL_IP", "HTTP_VIA", "HTTP_CF_CONNECTING_IP")


def bearer_token(secret: str, *, id: str = "operator") -> Authenticator:
    """An authenticator that accepts `Authorization: Bearer <secret>` as the principal `token:<id>`."""
    if not secret or not secret.strip():
        raise ConfigError("bearer_token() was given an empty secret. Give it a long random one.")
    expected = register_secret(secret.strip()).encode()
    principal = Principal("token", "operator", id)

    def authenticate(request: "Request") -> Principal:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("Send the API token in a header: Authorization: Bearer TOKEN.")
        if not hmac.compare_digest(token.strip().encode("latin-1", "replace"), expected):
            raise Unauthenticated("The bearer token is wrong.")
        return principal

    return authenticate


def allow_anonymous(request: "Request") -> Principal:
    """An authenticator that opens the API to anyone who can reach it."""
    return ANONYMOUS


def is_direct_local(request: "Request") -> bool:
    """Whether a program on this machine made the request itself: no proxy, bridge or foreign page."""
    environ = request.environ
    if BRIDGE_KEY in environ or any(key.startswith(_FORWARDING) for key in environ):
        return False
    host = environ.get("HTTP_HOST", "")
    origin = environ.get("HTTP_ORIGIN")
    try:
        return (
            _is_loopback(environ.get("REMOTE_ADDR"))
            and _is_loopback(urlsplit(f"//{host}").hostname)
            and (origin is None or urlsplit(origin).netloc == host)
        )
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _is_loopback(name: str | None) -> bool:
    if name == "localhost":
        return True
    address = ipaddress.ip_address(name or "")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class OwnerOnly:
    """An `authorize` rule: callers see their own runs, and approvers the question put to them."""

    def __call__(self, principal: Principal, action: str, run: Run | None) -> bool:
        if run is None:
            return action == "send"
        if run.owner == principal.name:
            return True
        asked = run.suspend is not None and principal.verified and principal.name in run.suspend.approvers
        return asked and action in ("read", "respond")

    def address_space(self, principal: Principal) -> str:
        """Any rule may have this attribute. Callers with different spaces never share an address."""
        return principal.name


owner_only = OwnerOnly()
