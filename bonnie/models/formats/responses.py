"""OpenAI's Responses API, with nothing stored at the provider."""

from bonnie.models import errors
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
    result_text,
)
from bonnie.models.formats.schemas import portable
from bonnie.models.providers import PDF
from bonnie.protocols import Progress, Prompt, ToolSpec
from bonnie.values import Json, Message, ToolCall, Usage, drop_empty


class Responses(Adapter):
    path = "/responses"

    def headers(self) -> dict[str, str]:
        return {"api-key": self.endpoint.api_key} if self.endpoint.provider == "azure" else super().headers()

    def _settings(self) -> Json:
        limit = self.endpoint.model.max_tokens
        return {"store": False, "include": ["reasoning.encrypted_content"], "max_output_tokens": limit}

    def _tool(self, spec: ToolSpec) -> Json:
        about = {"name": spec.name, "description": spec.description, "parameters": portable(spec.parameters)}
        return {"type": "function", **about, "strict": False}  # strict makes every argument required

    def begin(self, prompt: Prompt, progress: Progress) -> tuple[bytes, ReplyParser]:
        items = filter(None, (self.encode(message).data for message in prompt.messages))
        instructions = b',"instructions":' + dumps(prompt.system) if prompt.system.strip() else b""
        start = self._start + instructions + self._tools(prompt.tools)
        return b'%b,"input":[%b]}' % (start, b",".join(items)), _Parser(self.source, progress)

    def _encode(self, message: Message) -> EncodedMessage:
        if message.role == "assistant":
            layout = self.own_data(message).get("layout") or plain_layout(message)
            items = [_item(entry, part) for entry, part in laid_out(message, layout)]
            while items and items[-1]["type"] == "reasoning":  # refused without the item that it led to
                items.pop()
            return EncodedMessage(dumps(*items))
        text, attached = media.split(message, self.endpoint)
        parts = [{"type": "input_text", "text": result_text(message, text)}, *map(_media, attached)]
        if message.role == "user":
            return EncodedMessage(dumps({"role": "user", "content": parts}))
        output = parts if attached else parts[0]["text"]
        return EncodedMessage(
            dumps({"type": "function_call_output", "call_id": message.call_id, "output": output})
        )


def _item(entry: Json, part: str | ToolCall | None) -> Json:
    if part is None:
        return entry
    kept = drop_empty(id=entry.get("id"), phase=entry.get("phase"))
    if isinstance(part, ToolCall):
        return kept | {
            "type": "function_call",
            "call_id": part.id,
            "name": part.name,
            "arguments": part.arguments,
        }
    content = [{"type": "output_text", "text": part, "annotations": []}]
    return kept | {"type": "message", "role": "assistant", "status": "completed", "content": content}


def _media(file: media.Media) -> Json:
    if file.media_type == PDF:
        return {"type": "input_file", "filename": file.filename, "file_data": file.url}
    return {"type": "input_image", "image_url": file.url, "detail": "auto"}


class _Parser(ReplyParser):
    def __init__(self, source: str, progress: Progress) -> None:
        super().__init__(source, progress)
        self._items: list[Json] = []

    def on_event(self, event: Json) -> None:
        kind = event.get("type", "").removeprefix("response.")
        if kind in ("output_text.delta", "refusal.delta"):
            self.text.append(event["delta"])
        elif kind in ("reasoning_summary_text.delta", "reasoning_text.delta"):
            self.reasoning.append(event["delta"])
        elif kind == "output_item.done":
            self._items.append(event["item"])
        elif kind == "completed":
            self._end(event["response"])
        elif kind == "incomplete":
            reason = (event["response"].get("incomplete_details") or {}).get("reason")
            if reason != "max_output_tokens":
                raise errors.refused(str(reason))
            self.has_reached_limit = True
            self._end(event["response"])
        elif kind == "failed":
            raise errors.from_event(event["response"].get("error"))
        elif kind == "error" or event.get("error"):
            raise errors.from_event(event.get("error") or event)

    def _end(self, response: Json) -> None:
        usage = response.get("usage") or {}
        cached = (usage.get("input_tokens_details") or {}).get("cached_tokens")
        self.usage = Usage(count(usage.get("input_tokens")), count(usage.get("output_tokens")), count(cached))
        self._items = self._items or response.get("output") or []
        self.has_ended = True

    def _message(self) -> Message:
        parts = [part for item in self._items if item["type"] == "message" for part in item["content"]]
        is_refusal = any(part["type"] == "refusal" for part in parts)
        thoughts = [item for item in self._items if item["type"] == "reasoning"]
        # An ID ties an item to its reasoning, so both go back or neither does.
        keeps_reasoning = thoughts and all(item.get("encrypted_content") for item in thoughts)
        texts, calls = [], []
        layout: list[Json] = []
        for item in self._items:
            kept = drop_empty(id=keeps_reasoning and item.get("id"), phase=item.get("phase"))
            if item["type"] == "message":
                texts.append(joined([p.get("text") or p.get("refusal") or "" for p in item["content"]]))
                layout.append(kept | {"length": len(texts[-1])})
            elif item["type"] == "function_call" and not is_refusal:
                calls.append(new_call(item.get("call_id"), item.get("name"), item.get("arguments")))
                layout.append(kept | {"call": True})
            elif item["type"] == "reasoning" and keeps_reasoning:
                thought = {
                    "summary": item.get("summary") or [],
                    "encrypted_content": item["encrypted_content"],
                }
                layout.append(kept | {"type": "reasoning"} | thought)
        message = Message("assistant", "".join(texts), calls, reasoning=joined(self.reasoning))
        if keeps_reasoning or any("phase" in entry for entry in layout):
            message.opaque = {"source": self.source, "layout": layout}
        return message
