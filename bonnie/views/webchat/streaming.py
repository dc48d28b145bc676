"""Turns the changes to one exchange into a protocol's events."""

import base64
import binascii
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from bonnie import wire
from bonnie.errors import BadRequest
from bonnie.values import File, Json
from bonnie.views.webchat.conversation import HELD, Attachment, Conversation, Exchange, Part, Text

CUT_OFF = "The connection was closed before the reply ended. Reload to see the rest."
MAX_LABEL = 255

FileUrl = Callable[[Attachment], str]


class Encoder(Protocol):
    """`sent` is the exchange as the client has it at that moment."""

    def begin(self, sent: Exchange) -> Iterator[Json]: ...

    def change(self, old: Part | None, new: Part) -> Iterator[Json]:
        """A new part, more of a text, or a call's next state."""

    def retract(self, draft: Text, sent: Exchange) -> Iterator[Json]:
        """Take back text from a model call that failed or was cut off."""

    def finish(self, exchange: Exchange) -> Iterator[Json]: ...

    def fail(self, message: str) -> Iterator[Json]: ...


def stream_exchange(
    encoder: Encoder, conversation: Conversation, updates: Iterator[None], sent: Exchange
) -> Iterator[bytes]:
    """Until the exchange ends or waits for a person. Closing it early leaves the turn running."""
    sent = replace(sent, parts=list(sent.parts))
    yield encode(encoder.begin(sent))
    for _ in updates:
        if (exchange := conversation.find(sent.id)) is None:
            break
        if exchange.state == "queued" and conversation.state != "running":
            held = Text(f"{exchange.id}-held", HELD, is_notice=True)
            exchange = replace(exchange, parts=[held], state=conversation.state, asked=conversation.asked)
        yield encode(_changes(encoder, sent, exchange))
        if exchange.state not in ("queued", "running"):
            yield encode(encoder.finish(exchange))
            return
    # Both protocols' clients take a stream that only stops for a success.
    yield encode(encoder.fail(CUT_OFF))


def _changes(encoder: Encoder, sent: Exchange, exchange: Exchange) -> Iterator[Json]:
    last = sent.parts[-1] if sent.parts else None
    if isinstance(last, Text) and last.is_draft:
        now = next((part for part in exchange.parts if part.id == last.id), None)
        if not isinstance(now, Text) or now.is_notice or not now.text.startswith(last.text):
            sent.parts.pop()
            yield from encoder.retract(last, sent)
    known = {part.id: part for part in sent.parts}
    for part in exchange.parts:
        if part != known.get(part.id):
            yield from encoder.change(known.get(part.id), part)
    sent.parts = list(exchange.parts)


def encode(events: Iterator[Json]) -> bytes:
    return b"".join(b"data: " + wire.encode(event).strip() + b"\n\n" for event in events)


def added_text(old: Part | None, new: Text) -> str:
    return new.text[len(old.text) :] if isinstance(old, Text) else new.text


def question_of(exchange: Exchange | None) -> Json | None:
    if exchange is None or (asked := exchange.asked) is None:
        return None
    return {"id": asked.id, "prompt": asked.prompt, "options": list(asked.options)}


def file_from_url(url: str, filename: str, media_type: str) -> File:
    """The server never fetches an address that a browser names."""
    head, _, data = url.partition(",")
    if not (head.startswith("data:") and head.endswith(";base64")):
        raise BadRequest("Send each file in the message itself, as a base64 data: URL.")
    return file_from_base64(data, filename, media_type or head[5:].partition(";")[0])


def file_from_base64(data: str, filename: str, media_type: str) -> File:
    try:
        content = base64.b64decode(data, validate=True)
    except (binascii.Error, ValueError):
        raise BadRequest("A file's data is not valid base64.") from None
    return File(filename[:MAX_LABEL] or "file", media_type[:MAX_LABEL] or "application/octet-stream", content)
