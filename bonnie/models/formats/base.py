"""What the three wire formats share: a history that is encoded once, and a reply that grows."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from bonnie.models.errors import ProviderError
from bonnie.models.providers import Endpoint
from bonnie.protocols import Progress, Prompt, Reply, ToolSpec
from bonnie.redaction import scrub
from bonnie.values import Json, Message, ToolCall, Usage

LIMIT_NOTE = "\n\n[The reply stops here: it reached the model's output limit.]"

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode
_decode = json.JSONDecoder(strict=False).decode
# What reading raises when an event has not the shape that its provider documents.
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def dumps(*values: Any) -> bytes:
    """The values as JSON with commas between, ready to be spliced into an array."""
    return _to_json(values)[1:-1].encode(errors="replace")


class EncodedMessage(NamedTuple):
    """A message on the wire. What `extra` holds is each format's own affair."""

    data: bytes
    extra: bytes = b""


class ReplyParser(ABC):
    """Builds one reply from its events."""

    def __init__(self, source: str, progress: Progress) -> None:
        self.source = source
        self.has_ended = False
        self.has_reached_limit = False
        self.is_paused = False  # the provider wants the reply so far sent back, to go on with it
        self.usage = Usage()
        self._progress = progress
        self._said: dict[Literal["text", "reasoning"], list[str]] = {"reasoning": [], "text": []}
        self.text, self.reasoning = self._said["text"], self._said["reasoning"]

    @abstractmethod
    def on_event(self, event: Json) -> None: ...

    @abstractmethod
    def _message(self) -> Message: ...

    def on_done(self) -> None:  # noqa: B027 - only one format ends with it
        """`data: [DONE]`."""

    def take(self, events: list[bytes]) -> bool:
        """Reads the events and reports their deltas as one. True once the reply has ended."""
        marks = len(self.reasoning), len(self.text)
        try:
            for data in events:
                if (data := data.strip()) == b"[DONE]":
                    self.on_done()
                elif data:
                    self.on_event(_decode(data.decode(errors="replace")))
                if self.has_ended:
                    break
            deltas = [joined(said[mark:]) for said, mark in zip(self._said.values(), marks, strict=True)]
        except _MISSHAPEN:
            raise ProviderError("the reply holds an event that cannot be read") from None
        for kind, delta in zip(self._said, deltas, strict=True):
            if delta:
                self._progress(kind, delta)
        return self.has_ended

    def reply(self, model_name: str) -> Reply:
        try:
            message = self._message()
            if message.opaque and scrub(saved := _to_json(message.opaque)) != saved:
                message.opaque = None  # it may be neither changed nor saved as it is
        except _MISSHAPEN:
            raise ProviderError("the reply cannot be read") from None
        if self.has_reached_limit:
            if message.calls or not message.text.strip():
                raise ProviderError("the reply reached the output limit. Raise Model(max_tokens=)", "final")
            self._progress("text", LIMIT_NOTE)
            message = Message("assistant", message.text + LIMIT_NOTE, reasoning=message.reasoning)
        return Reply(message, self.usage, model_name)


class Adapter(ABC):
    """One wire format, for one endpoint."""

    path: str

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.source = f"{endpoint.name}@{urlsplit(endpoint.base_url).netloc}"
        self.key = f"{self.source} {endpoint.context_tokens}"  # of its encodings in `Message.encoded`
        self.tool = lru_cache(maxsize=1024)(lambda spec: dumps(self._tool(spec)))
        fixed = {"model": endpoint.model_id, "stream": True} | self._settings() | {**endpoint.model.options}
        self._start = dumps({name: value for name, value in fixed.items() if value is not None})[:-1]

    def headers(self) -> dict[str, str]:
        key = self.endpoint.api_key
        return {"authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def begin(self, prompt: Prompt, progress: Progress) -> tuple[bytes, ReplyParser]:
        """The request's body, and the parser for its reply."""

    @abstractmethod
    def _settings(self) -> Json: ...

    @abstractmethod
    def _tool(self, spec: ToolSpec) -> Json: ...

    @abstractmethod
    def _encode(self, message: Message) -> EncodedMessage: ...

    def encode(self, message: Message) -> EncodedMessage:
        encoded: EncodedMessage | None = message.encoded.get(self.key)
        if encoded is None:
            encoded = message.encoded[self.key] = self._encode(message)
        return encoded

    def substitute(self, message: Message, stand_in: Message) -> None:
        message.encoded[self.key] = self.encode(stand_in)

    def own_data(self, message: Message) -> Json:
        """The message's opaque data, if it came from here."""
        return message.opaque if message.opaque and message.opaque.get("source") == self.source else {}

    def _tools(self, specs: Sequence[ToolSpec]) -> bytes:
        return b',"tools":[%b]' % b",".join(map(self.tool, specs)) if specs else b""


def joined(deltas: list[str]) -> str:
    """A character outside the basic plane may come as two escapes, in two deltas."""
    text = "".join(deltas)
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def count(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 2**40 else 0


def new_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """The runner names a call that has no ID."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return ToolCall(str(call_id or ""), str(name or ""), text if text.strip() else "{}")


def replayed(call: ToolCall) -> ToolCall:
    """The call as any provider accepts it. If it was malformed, its result says so."""
    try:
        is_sound = _to_json(json.loads(call.arguments)).startswith("{")
    except (ValueError, RecursionError):
        is_sound = False
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "unnamed"
    return ToolCall(call.id, name, call.arguments if is_sound else "{}")


def laid_out(message: Message, layout: Sequence[Json]) -> Iterator[tuple[Json, str | ToolCall | None]]:
    """Each entry of a saved layout, with its share of the message's text or its call.

    A layout keeps a reply's order and opaque parts. Its text and calls are only marked there, by
    `length` and `call`, since the runner saves those and may change them.
    """
    text, calls = message.text, iter(message.calls)
    texts_left = sum("length" in entry for entry in layout)
    for entry in layout:
        if "length" in entry:
            texts_left -= 1
            length = entry["length"] if texts_left else len(text)
            share, text = text[:length], text[length:]
            if share.strip():
                yield entry, share
        elif "call" not in entry:
            yield entry, None
        elif call := next(calls, None):
            yield entry, replayed(call)


def plain_layout(message: Message) -> list[Json]:
    return [{"length": len(message.text)}, *({"call": True} for _ in message.calls)]


def result_text(message: Message, text: str) -> str:
    """For the formats that have no flag for a failed call."""
    return f"Error: {text}" if message.is_error else text
