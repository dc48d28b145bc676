"""Chat Completions, as the compatible servers speak it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bonnie.models import errors
from bonnie.models.formats import media
from bonnie.models.formats.base import (
    Adapter,
    EncodedMessage,
    ReplyParser,
    count,
    dumps,
    joined,
    new_call,
    replayed,
    result_text,
)
from bonnie.models.formats.schemas import portable
from bonnie.models.providers import PDF
from bonnie.protocols import Progress, Prompt, ToolSpec
from bonnie.values import Json, Message, Usage, drop_empty

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_USER_TEXT = b'{"role":"user","content":"'


class Chat(Adapter):
    """A tool message holds only text. Its `extra` is a user message with its media."""

    path = "/chat/completions"

    def _settings(self) -> Json:
        endpoint = self.endpoint
        is_newer = endpoint.provider == "groq" or "api.openai.com" in self.source or ".azure." in self.source
        is_claude = endpoint.name.startswith("openrouter/anthropic/")
        return {
            "stream_options": {"include_usage": True},
            "max_completion_tokens" if is_newer else "max_tokens": endpoint.model.max_tokens,
            "cache_control": {"type": "ephemeral"} if is_claude else None,
        }

    def _tool(self, spec: ToolSpec) -> Json:
        without = ("$schema", "additionalProperties") if self.endpoint.provider == "gemini" else ()
        parameters = portable(spec.parameters, without=without)
        about = {"name": spec.name, "description": spec.description, "parameters": parameters}
        return {"type": "function", "function": about}

    def begin(self, prompt: Prompt, progress: Progress) -> tuple[bytes, ReplyParser]:
        parts = self._history(prompt.messages)
        if self.endpoint.provider in ("llamacpp", "vllm"):
            parts = _alternating(parts)
        if prompt.system.strip():
            parts.insert(0, dumps({"role": "system", "content": prompt.system}))
        body = b'%b%b,"messages":[%b]}' % (self._start, self._tools(prompt.tools), b",".join(parts))
        return body, _Parser(self.source, progress)

    def _history(self, messages: Sequence[Message]) -> list[bytes]:
        parts: list[bytes] = []
        after_results: tuple[bytes, ...] = ()
        for message in messages:
            data, extra = self.encode(message)
            if message.role != "tool":
                parts += after_results
                after_results = ()
            if data:
                parts.append(data)
            if extra:
                after_results += (extra,)
        return [*parts, *after_results]

    def _encode(self, message: Message) -> EncodedMessage:
        if message.role == "assistant":
            return EncodedMessage(
                dumps(self._assistant(message)) if message.calls or message.text.strip() else b""
            )
        text, attached = media.split(message, self.endpoint)
        if message.role == "user":
            return EncodedMessage(_user(text, attached))
        result = {"role": "tool", "tool_call_id": message.call_id, "content": result_text(message, text)}
        caption = f"[attachment] From the result of {message.call_id}:"
        return EncodedMessage(dumps(result), _user(caption, attached) if attached else b"")

    def _assistant(self, message: Message) -> Json:
        own, provider = self.own_data(message), self.endpoint.provider
        calls: list[Json] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in map(replayed, message.calls)
        ]
        signatures = own.get("extra_content") or ([_UNSIGNED] if provider == "gemini" else [])
        for call, signature in zip(calls, signatures, strict=False):
            call.update(drop_empty(extra_content=signature))
        encoded: Json = {"role": "assistant", "content": message.text if message.text.strip() else None}
        if own.get("reasoning_content") or provider == "deepseek":
            encoded["reasoning_content"] = message.reasoning if own else " "
        return encoded | drop_empty(tool_calls=calls, reasoning_details=own.get("reasoning_details"))


def _user(text: str, attached: list[media.Media]) -> bytes:
    parts = [{"type": "text", "text": text}, *map(_media, attached)]
    return dumps({"role": "user", "content": parts if attached else text})


def _media(file: media.Media) -> Json:
    if file.media_type == PDF:
        return {"type": "file", "file": {"filename": file.filename, "file_data": file.url}}
    return {"type": "image_url", "image_url": {"url": file.url}}


def _alternating(parts: list[bytes]) -> list[bytes]:
    """Joins neighbouring user messages, which the templates of many local models refuse."""
    merged: list[bytes] = []
    for part in parts:
        if not (merged and part.startswith(_USER_TEXT[:-1]) and merged[-1].startswith(_USER_TEXT[:-1])):
            merged.append(part)
        elif part.startswith(_USER_TEXT) and merged[-1].startswith(_USER_TEXT):
            merged[-1] = merged[-1][:-2] + b"\\n\\n" + part[len(_USER_TEXT) :]
        else:
            merged[-1] = b"%b[%b,%b]}" % (_USER_TEXT[:-1], _content_parts(merged[-1]), _content_parts(part))
    return merged


def _content_parts(user_message: bytes) -> bytes:
    content = user_message[len(_USER_TEXT) - 1 : -1]
    return content[1:-1] if content.startswith(b"[") else b'{"type":"text","text":%b}' % content


@dataclass
class _Call:
    id: Any
    name: Any = None
    arguments: list[str] = field(default_factory=list)
    extra_content: Any = None


class _Parser(ReplyParser):
    def __init__(self, source: str, progress: Progress) -> None:
        super().__init__(source, progress)
        self._calls: list[_Call] = []
        self._by_index: dict[Any, _Call] = {}
        self._details: dict[Any, Json] = {}
        self._has_reasoning_content = self._is_refusal = False
        self._has_choices = False
        self._finish_reason = None

    def on_event(self, event: Json) -> None:
        if error := event.get("error"):
            raise errors.from_event(error)
        if usage := event.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            self.usage = Usage(
                count(usage.get("prompt_tokens")),
                count(usage.get("completion_tokens")),
                count(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")),
                count(details.get("cache_write_tokens")),
            )
        if choices := event.get("choices"):
            self._has_choices = True
            self._finish_reason = choices[0].get("finish_reason") or self._finish_reason
            delta = choices[0].get("delta") or {}
            if text := delta.get("content"):
                self.text.append(text)
            if not text or len(delta) > 1:
                self._on_delta(delta)

    def _on_delta(self, delta: Json) -> None:
        if refusal := delta.get("refusal"):
            self.text.append(refusal)
            self._is_refusal = True
        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
            self.reasoning.append(thought)
        self._has_reasoning_content |= delta.get("reasoning_content") is not None
        for fragment in delta.get("tool_calls") or ():
            self._on_call(fragment)
        for fragment in delta.get("reasoning_details") or ():
            self._on_detail(fragment)

    def _on_call(self, fragment: Json) -> None:
        call_id, index = fragment.get("id"), fragment.get("index")
        call = self._by_index.get(index)
        if call is None or (call_id and call.id and call_id != call.id):
            self._calls.append(call := _Call(call_id))
        self._by_index[index] = self._by_index[None] = call
        function = fragment.get("function") or {}
        call.id, call.name = call.id or call_id, call.name or function.get("name")
        call.extra_content = call.extra_content or fragment.get("extra_content")
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _on_detail(self, fragment: Json) -> None:
        # Encrypted ones come whole, and several may share an index.
        key = len(self._details) if "data" in fragment else (fragment.get("type"), fragment.get("index"))
        detail = self._details.setdefault(key, {})
        for name, value in fragment.items():
            if name in ("text", "summary"):
                detail[name] = detail.get(name, "") + (value or "")
            elif not detail.get(name):
                detail[name] = value

    def on_done(self) -> None:
        self.has_reached_limit = self._finish_reason == "length"
        if self._finish_reason == "content_filter":
            raise errors.refused("content_filter")
        if self._finish_reason in ("error", "abort", "insufficient_system_resource") or not self._has_choices:
            raise errors.ProviderError("the provider broke off its reply")
        self.has_ended = True

    def _message(self) -> Message:
        given = [] if self._is_refusal else self._calls
        calls = [new_call(call.id, call.name, joined(call.arguments)) for call in given]
        signatures = [call.extra_content for call in given]
        own = drop_empty(
            extra_content=any(signatures) and signatures,
            reasoning_content=self._has_reasoning_content,
            reasoning_details=list(self._details.values()),
        )
        opaque = {"source": self.source} | own if own else None
        return Message("assistant", joined(self.text), calls, reasoning=joined(self.reasoning), opaque=opaque)
