"""Anthropic's Messages API.

A thinking block's signature covers all that came before it, and Bonnie's history is not append-only:
context lines go, summaries come, tools change. So each reply is saved with a checksum of the prompt
that led to it, and its thinking is sent back only while the prompt still begins that way.
"""

import json
from collections.abc import Sequence
from zlib import crc32

from bonnie.models import errors
from bonnie.models.errors import ProviderError
from bonnie.models.formats import media
from bonnie.models.formats.base import (
    Adapter,
    EncodedMessage,
    ReplyParser,
    count,
    dumps,
    joined,
    laid_out,
    new_call,
    plain_layout,
    replayed,
)
from bonnie.models.formats.schemas import portable
from bonnie.models.providers import PDF
from bonnie.protocols import Progress, Prompt, ToolSpec
from bonnie.values import Json, Message, ToolCall, Usage

VERSION = "2026-10-21"
MAX_TOKENS = 32_000

_CACHE = {"type": "ephemeral"}
_CACHE_MARK = b',"cache_control":%b}' % dumps(_CACHE)
_OPENINGS = {False: b']},{"role":"user","content":[', True: b']},{"role":"assistant","content":['}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Messages(Adapter):
    """An encoded message is its content blocks; its `extra` is the same with the thinking."""

    path = "/v1/messages"

    def headers(self) -> dict[str, str]:
        return {"x-api-key": self.endpoint.api_key, "anthropic-version": VERSION}

    def _settings(self) -> Json:
        return {"max_tokens": self.endpoint.model.max_tokens or MAX_TOKENS, "cache_control": _CACHE}

    def _tool(self, spec: ToolSpec) -> Json:
        return {"name": spec.name, "description": spec.description, "input_schema": portable(spec.parameters)}

    def begin(self, prompt: Prompt, progress: Progress) -> tuple[bytes, ReplyParser]:
        preamble = self._tools(prompt.tools)
        if prompt.system.strip():
            preamble += b',"system":[%b]' % dumps(_text(prompt.system) | {"cache_control": _CACHE})
        parts, checksum = self._history(prompt.messages, crc32(preamble), bool(prompt.tools))
        parts[0] = b'%b%b,"messages":[%b' % (self._start, preamble, parts[0].removeprefix(b"]},"))
        return b"".join([*parts, b"]}]}"]), _Parser(self.source, progress, checksum)

    def _history(
        self, messages: Sequence[Message], checksum: int, has_tools: bool
    ) -> tuple[list[bytes], int]:
        parts: list[bytes] = []
        was_assistant, may_mark, is_marked = None, False, False
        for message in messages:
            is_in_words = not has_tools and (message.calls or message.call_id)
            data, with_thinking = self.encode(self._in_words(message) if is_in_words else message)
            if with_thinking and (message.opaque or {}).get("after") == checksum:
                data = with_thinking
            if not data:
                continue
            if may_mark and not message.seq and not is_marked:
                # This turn's context lines begin here. The next turn shares only what is before them.
                parts[-1], is_marked = parts[-1][:-1] + _CACHE_MARK, True
            is_assistant = message.role == "assistant"
            parts += (b"," if is_assistant == was_assistant else _OPENINGS[is_assistant], data)
            was_assistant, may_mark = is_assistant, bool(message.seq) and data is not with_thinking
            checksum = crc32(data, checksum)
        return parts, checksum

    def _encode(self, message: Message) -> EncodedMessage:
        if message.role == "assistant":
            plain = dumps(*_blocks(message, plain_layout(message)))
            layout = self.own_data(message).get("layout")
            is_sendable = plain or not message.seq  # thinking alone, only to end a pause
            return EncodedMessage(plain, dumps(*_blocks(message, layout)) if layout and is_sendable else b"")
        text, attached = media.split(message, self.endpoint)
        content = [_text(text), *map(_media, attached)]
        if message.role == "user":
            return EncodedMessage(dumps(*content))
        result = {"type": "tool_result", "tool_use_id": message.call_id, "is_error": message.is_error}
        return EncodedMessage(dumps(result | {"content": content if attached else text}))

    def _in_words(self, message: Message) -> Message:
        """Tool blocks are refused in a request that offers no tools."""
        if "in words" not in message.encoded:
            calls = [f"[called {call.name}({call.arguments})]" for call in map(replayed, message.calls)]
            text = "\n".join([message.text, *calls]).strip() if calls else f"[result] {message.text}"
            message.encoded["in words"] = Message("assistant" if calls else "user", text)
        in_words: Message = message.encoded["in words"]
        return in_words


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _media(file: media.Media) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
    return {"type": "document" if file.media_type == PDF else "image", "source": source}


def _blocks(message: Message, layout: list[Json]) -> list[Json]:
    return [
        {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        if isinstance(part, ToolCall)
        else (entry if part is None else _text(part))
        for entry, part in laid_out(message, layout)
    ]


class _Parser(ReplyParser):
    def __init__(self, source: str, progress: Progress, checksum: int) -> None:
        super().__init__(source, progress)
        self._checksum = checksum
        self._blocks: list[tuple[Json, dict[str, list[str]]]] = []  # each as it began, and its deltas
        self._deltas: dict[int, dict[str, list[str]]] = {}
        self._counts: Json = {}
        self._stop_reason = None

    def on_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            if field := _DELTA_FIELDS.get(event["delta"]["type"]):
                self._extend(event["index"], field, event["delta"][field])
        elif kind == "content_block_start":
            block = event["content_block"]
            self._deltas[event["index"]] = {}
            self._blocks.append((block, self._deltas[event["index"]]))
            for field in ("text", "thinking", "signature"):
                if block.get(field):
                    self._extend(event["index"], field, block[field])
        elif kind == "message_start":
            self._counts, self._stop_reason = dict(event["message"].get("usage") or {}), None
        elif kind == "message_delta":
            self._stop_reason = event["delta"].get("stop_reason") or self._stop_reason
            self._counts |= {name: n for name, n in (event.get("usage") or {}).items() if n is not None}
        elif kind == "message_stop":
            self._end()
        elif kind == "error":
            raise errors.from_event(event.get("error"))

    def _extend(self, index: int, field: str, delta: str) -> None:
        self._deltas[index].setdefault(field, []).append(delta)
        if field == "text":
            self.text.append(delta)
        elif field == "thinking":
            self.reasoning.append(delta)

    def _end(self) -> None:
        self.has_reached_limit = self._stop_reason == "max_tokens"
        if self._stop_reason == "refusal":
            raise errors.refused("refusal")
        if self._stop_reason == "model_context_window_exceeded":
            raise ProviderError("the reply filled the model's context", "overflow")
        if self._stop_reason == "schema_enforcement_failed":
            raise ProviderError("the reply did not fit its schema")
        fresh, output, read, written = (
            count(self._counts.get(f"{name}_tokens"))
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        self.usage += Usage(fresh + read + written, output, read, written)
        self.has_ended, self.is_paused = True, self._stop_reason == "pause_turn"

    def _message(self) -> Message:
        layout: list[Json] = []
        calls = []
        for block, deltas in self._blocks:
            whole = {field: joined(each) for field, each in deltas.items()}
            arguments = whole.pop("partial_json", "")
            if block["type"] == "text":
                layout.append({"length": len(whole.get("text", ""))})
            elif block["type"] == "tool_use":
                layout.append({"call": True})
                calls.append(new_call(block.get("id"), block.get("name"), arguments or block.get("input")))
            else:
                layout.append(block | whole | ({"input": json.loads(arguments)} if arguments else {}))
        message = Message("assistant", joined(self.text), calls, reasoning=joined(self.reasoning))
        if any("type" in entry for entry in layout):
            message.opaque = {"source": self.source, "after": self._checksum, "layout": layout}
        return message
