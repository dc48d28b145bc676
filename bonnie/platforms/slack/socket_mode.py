"""Socket Mode: Slack's events over a connection that Bonnie opens, so that no public URL is needed."""

import json
import logging
from collections.abc import Callable

from websockets.exceptions import ConnectionClosedOK, WebSocketException
from websockets.sync.client import connect

from bonnie.errors import BonnieError
from bonnie.platforms import web
from bonnie.platforms.errors import TryLater
from bonnie.platforms.payload import Payload
from bonnie.threads import Stop
from bonnie.values import Json, drop_empty

_silent = logging.Logger("bonnie.websockets")  # it logs frames, and a URL that holds a ticket
_silent.disabled = True


_ROUTINE = ("", "warning", "refresh_requested")
_REMEDIES = {
    "too_many_websockets": "An app may have ten connections. Stop the other programs that use its token.",
    "link_disabled": "Switch Socket Mode on in the app's settings.",
}
REFUSED_SECONDS = 10


def _check_reason(reason: str) -> None:
    if reason not in _ROUTINE:
        message = f"Slack ended the connection with {reason[:80]}. {_REMEDIES.get(reason, '')}"
        raise TryLater(message.strip(), seconds=REFUSED_SECONDS)


def listen(url: str, handle: Callable[[str, Payload], Json | None], stop: Stop) -> None:
    """Serve one connection until Slack ends it. An envelope is acknowledged only once `handle` returns."""
    try:
        with connect(
            url, open_timeout=web.READ_SECONDS, close_timeout=1, max_size=2**22, logger=_silent
        ) as socket:
            while True:
                try:
                    envelope = Payload.parse(socket.recv(timeout=0.2))
                except TimeoutError:
                    continue
                finally:
                    stop.check()
                if envelope["type"].text == "disconnect":
                    _check_reason(envelope["reason"].text)
                    break
                if envelope_id := envelope["envelope_id"].text:
                    try:
                        reply = handle(envelope["type"].text, envelope["payload"])
                    except BonnieError:
                        continue  # Slack sends it again
                    socket.send(json.dumps(drop_empty(envelope_id=envelope_id, payload=reply)))
    except ConnectionClosedOK:
        pass
    except (WebSocketException, OSError) as error:
        raise TryLater(f"The connection to Slack was lost ({type(error).__name__}).") from None
    stop.sleep(0.2)
