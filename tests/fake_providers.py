"""The three model APIs on pytest-httpserver. Each refuses what the real service refuses."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass
from itertools import count

from fake_caches import bare, blocks_of, cache_for, is_recent_gpt
from werkzeug import Response

KEY = "sk-test-0123456789abcdef"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
_numbers = count(1)


@dataclass
class Say:
    """A reply. `calls` are (name, arguments as text). `ending` is `limit`, `filter` or `cut`."""

    text: str = ""
    calls: tuple = ()
    thinking: str = ""
    ending: str = ""
    call_id: str = ""

    def named_calls(self):
        return [(self.call_id or f"call_{next(_numbers)}", *call) for call in self.calls]


class Refusal(Exception):
    pass


def need(condition, complaint):
    if not condition:
        raise Refusal(complaint)


def error(status, message, headers=None, **fields):
    body = json.dumps({"error": {"message": message, **fields}})
    return Response(body, status, headers, content_type="application/json")


def sse(events):
    lines = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in events)
    return "".join(f"data: {line}\n\n" for line in lines).encode()


def stream(events):
    return Response(sse(events), content_type="text/event-stream")


def pieces(text):
    return [text[at : at + 3] for at in range(0, len(text), 3)]


def digest(value):
    return hashlib.sha256(json.dumps(bare(value), sort_keys=True).encode()).hexdigest()


def check_media(media_type, data):
    whole = {"image/png": PNG, "application/pdf": PDF}.get(media_type)
    need(whole and base64.b64decode(data, validate=True).startswith(whole), "Could not process image or PDF")


def check_data_url(url):
    check_media(*re.fullmatch(r"data:(.*?);base64,(.*)", url).groups())


def check_call(call_id, name, arguments):
    need(re.fullmatch(r"[\w-]{1,40}", call_id, re.ASCII), "bad call id")
    need(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), "bad tool name")
    need(isinstance(arguments, dict), "arguments must be an object")


def check_schema(schema):
    combiners = {"oneOf", "anyOf", "allOf", "not", "enum"}
    need(schema["type"] == "object" and not combiners & set(schema), "bad schema root")
    for each in schema["properties"].values():
        need(each.get("type") != "array" or "items" in each, "array schema missing items")


class Provider:
    """Gives `script` in order: a `Say`, text or a `Response`. `bodies` are the accepted requests.

    A reply reports 100 input tokens, 60 of them cached, unless `counts_tokens` is set. `rule` is called
    with each request's body, and may refuse it by returning a `Response`.
    """

    counts_tokens = False
    closing_events = 1
    tokens = (100, 60, 30)  # of the request being answered: all, read from the cache, and written to it

    def __init__(self, server, name, *script):
        self.name, self.script = name, list(script)
        self.provider = name.partition("/")[0]
        self.bodies, self.refusals, self.issued = [], [], []
        self.context_bytes = 10**9
        self.cache, self.rule = cache_for(name), lambda body: None
        root = f"/{next(_numbers)}"
        self.base_url = server.url_for(root).replace("localhost", "127.0.0.1")
        server.expect_request(root + self.full_path(), method="POST").respond_with_handler(self._handle)

    def full_path(self):
        is_claude = isinstance(self, Anthropic)
        if self.provider == "vertex" and is_claude:
            return f"/publishers/anthropic/models/{self.name.partition('/')[2]}:streamRawPredict"
        if self.provider == "vertex":
            return ("/endpoints/openapi" if isinstance(self, Chat) else "/publishers/openai/v1") + self.path
        if self.provider == "bedrock" and isinstance(self, Chat):
            return "/v1" + self.path
        if self.provider in ("azure", "bedrock"):
            return ("/anthropic" if is_claude else "/openai/v1") + self.path
        return self.path

    def model_field(self):
        model = self.name.partition("/")[2]
        if self.provider == "vertex" and isinstance(self, Anthropic):
            return None
        return f"google/{model}" if self.provider == "vertex" and model.startswith("gemini") else model

    def admits(self, request):
        return self.key_of(request.headers) == KEY

    def _handle(self, request):
        if not self.admits(request):
            return error(401, f"Incorrect API key provided: {self.key_of(request.headers)}")
        try:
            body = json.loads(request.data.decode())
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # no NaN or lone surrogate
            need(len(request.data) <= self.context_bytes, self.overflow)
            need(body["stream"] is True and body.get("model") == self.model_field(), "bad model")
            need(set(body) <= set(self.fields.split()), f"unknown fields in {list(body)}")
            need(body.get("tools") != [], "tools must not be empty")
            self.check(body, request.headers)
        except (Refusal, ValueError, KeyError) as refusal:
            self.refusals.append(str(refusal))
            return error(400, str(refusal), type="invalid_request_error")
        if response := self.rule(body):
            self.refusals.append(response.get_data(as_text=True))
            return response
        self.bodies.append(body)
        if self.counts_tokens:
            self.tokens = self.cache.meter(*self.prompt(body))
        step = self.script.pop(0) if self.script else "Done."
        if isinstance(step, Response):
            return step
        say = Say(step) if isinstance(step, str) else step
        events = list(self.events(say, body))
        return stream(events[: -self.closing_events] if say.ending == "cut" else events)

    def key_of(self, headers):
        if self.provider == "azure":
            return headers.get("api-key")
        return headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def last(self):
        return json.dumps(self.bodies[-1], ensure_ascii=False)


class Anthropic(Provider):
    path = "/v1/messages"
    fields = "model stream max_tokens system messages tools cache_control thinking anthropic_version"
    overflow = "prompt is too long: 210000 tokens > 200000 maximum"

    def key_of(self, headers):
        return (
            headers.get("x-api-key") if self.provider in ("anthropic", "azure") else super().key_of(headers)
        )

    def prompt(self, body):
        blocks = blocks_of(*body.get("tools", ()), {"content": body.get("system")}, *body["messages"])
        return ([*blocks[:-1], (blocks[-1][0], blocks[-1][1] or "cache_control" in body)],)

    def signature(self, body, blocks_before, thinking):
        return digest([self.name, body.get("system"), body.get("tools"), blocks_before, thinking])

    def check(self, body, headers):
        version = body.get("anthropic_version") or headers.get("anthropic-version")
        need(version in ("2026-10-21", "2023-06-01"), "anthropic-version")
        need(("anthropic_version" in body) == (self.provider == "vertex"), "anthropic_version")
        need(self.provider == "anthropic" or "cache_control" not in body, "cache_control: not permitted")
        need(body["max_tokens"] > 0, "max_tokens")
        need(json.dumps(body).count('"cache_control"') <= 4, "too many cache_control blocks")
        need(body["messages"][0]["role"] == "user", "the first message must be the user's")
        for index, tool in enumerate(body.get("tools", ())):
            check_schema(tool["input_schema"])
            for key in tool["input_schema"]["properties"]:
                complaint = (
                    f"tools.{index}.custom.input_schema.properties: Property keys should match pattern"
                )
                need(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), complaint)
        before, open_calls, used = [], [], set()
        for message in body["messages"]:
            need(message["content"], "empty content")
            results = [block.get("tool_use_id") for block in message["content"][: len(open_calls)]]
            need(results == open_calls, "tool_use ids were found without tool_result blocks")
            need(sum("tool_use_id" in each for each in message["content"]) == len(results), "orphan result")
            open_calls = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
            need(len(used) + len(open_calls) == len(used := used | set(open_calls)), "ids must be unique")
            for block in message["content"]:
                self.check_block(block, body, before)
                before.append([message["role"], block])
        need(before[-1][0] == "user" or before[-1][1]["type"] == "server_tool_use", "prefill")

    def check_block(self, block, body, before):
        if block["type"] == "text":
            need(block["text"].strip(), "text content blocks must contain non-whitespace text")
        elif block["type"] == "thinking":
            need("cache_control" not in block, "thinking cannot be marked")
            is_bound = block["signature"] == self.signature(body, before, block["thinking"])
            need(is_bound, "The thinking block is bound to a different conversation")
        elif block["type"] == "tool_use":
            need("tools" in body, "tool_use blocks need tools")
            check_call(block["id"], block["name"], block["input"])
        elif block["type"] == "tool_result":
            need(block["content"], "content cannot be empty")
            for inner in block["content"] if isinstance(block["content"], list) else ():
                self.check_block(inner, body, before)
        elif block["type"] in ("image", "document"):
            need((block["type"] == "image") == ("image" in block["source"]["media_type"]), "wrong block")
            check_media(block["source"]["media_type"], block["source"]["data"])
        else:
            need(block["type"] in ("redacted_thinking", "server_tool_use"), "unknown block")

    def events(self, say, body):
        total, read, written = self.tokens
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        usage["input_tokens"] = total - read - written
        yield {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}}
        yield {"type": "ping"}
        blocks = []
        if say.thinking:
            before = [[each["role"], block] for each in body["messages"] for block in each["content"]]
            self.issued.append(signature := self.signature(body, before, say.thinking))
            deltas = [{"type": "thinking_delta", "thinking": each} for each in pieces(say.thinking)]
            deltas.append({"type": "signature_delta", "signature": signature})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
            blocks.append(({"type": "redacted_thinking", "data": "sealed"}, []))
        deltas = [{"type": "text_delta", "text": each} for each in pieces(say.text)]
        blocks.append(({"type": "text", "text": ""}, deltas))
        for call_id, name, arguments in say.named_calls():
            deltas = [{"type": "input_json_delta", "partial_json": each} for each in pieces(arguments)]
            blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
            yield {"type": "content_block_stop", "index": index}
        usual = "tool_use" if say.calls else "end_turn"
        reason = {"limit": "max_tokens", "filter": "refusal"}.get(say.ending, usual)
        usage = {"output_tokens": 7, "input_tokens": None}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}


class Responses(Provider):
    path = "/responses"
    fields = "model stream instructions input store include tools max_output_tokens reasoning"
    overflow = "context_length_exceeded"

    def prompt(self, body):
        instructions = body.get("instructions", "")
        if "gpt-6.2" in self.name:  # it reads them after the input, where nothing is cached
            return blocks_of(*body.get("tools", ()), *body["input"]), instructions
        return (blocks_of(*body.get("tools", ()), {"content": instructions}, *body["input"]),)

    def check(self, body, headers):
        need(body["store"] is False, "stateful")
        need(body.get("include") in (None, ["reasoning.encrypted_content"]), "unknown include")
        for tool in body.get("tools", ()):
            need(tool["strict"] is False, "optional arguments would become required")
            check_schema(tool["parameters"])
        open_calls, ids = [], [item.get("id") for item in body["input"]]
        for item, next_id in zip(body["input"], [*ids[1:], None], strict=True):
            kind = item.get("type", "message")
            if kind == "reasoning":
                need(item["encrypted_content"] in self.issued, "invalid_encrypted_content")
                need(next_id and "summary" in item, "reasoning was provided without its following item")
            elif item.get("id"):
                need(f"rs_{item['id'].split('_')[1]}" in ids, "item was provided without its reasoning")
            if kind == "function_call":
                check_call(item["call_id"], item["name"], json.loads(item["arguments"]))
                open_calls.append(item["call_id"])
            elif kind == "function_call_output":
                need(item["call_id"] in open_calls, "No tool call found for function call output")
                open_calls.remove(item["call_id"])
                self.check_parts(item["output"] if isinstance(item["output"], list) else (), "user")
            elif kind == "message":
                self.check_parts(item["content"], item["role"])
        need(not open_calls, "No tool output found for function call")

    def check_parts(self, parts, role):
        for part in parts:
            need(part["type"].startswith("output_" if role == "assistant" else "input_"), "wrong part type")
            if "prompt_cache_breakpoint" in part:
                is_allowed = is_recent_gpt(self.name) and role != "assistant"
                need(is_allowed, "prompt_cache_breakpoint is not supported on this model")
                need(part["prompt_cache_breakpoint"] == {"mode": "explicit"}, "bad mode")
            if part["type"] in ("input_image", "input_file"):
                check_data_url(part["image_url"] if part["type"] == "input_image" else part["file_data"])

    def events(self, say, body):
        number, items = next(_numbers), []
        yield {"type": "response.created", "response": {}}
        if say.thinking:
            self.issued.append(sealed := digest([self.name, number]))
            yield {"type": "response.reasoning_summary_text.delta", "delta": say.thinking}
            items.append(
                {"type": "reasoning", "id": f"rs_{number}", "summary": [], "encrypted_content": sealed}
            )
        if say.text:
            yield from ({"type": "response.output_text.delta", "delta": each} for each in pieces(say.text))
            content = [{"type": "output_text", "text": say.text}]
            phase = "commentary" if say.calls else "final_answer"
            items.append({"type": "message", "id": f"msg_{number}", "phase": phase, "content": content})
        for at, (call_id, name, arguments) in enumerate(say.named_calls()):
            call = {"call_id": call_id, "name": name, "arguments": arguments}
            items.append({"type": "function_call", "id": f"fc_{number}_{at}", **call})
        yield from ({"type": "response.output_item.done", "item": item} for item in items)
        total, read, written = self.tokens
        details = {"cached_tokens": read, "cache_write_tokens": written}
        usage = {"input_tokens": total, "input_tokens_details": details, "output_tokens": 7}
        reason = {"limit": "max_output_tokens", "filter": "content_filter"}.get(say.ending)
        response = {"usage": usage, "incomplete_details": reason and {"reason": reason}}
        yield {"type": "response.incomplete" if reason else "response.completed", "response": response}


class Chat(Provider):
    """With the quirks of the provider that its name begins with."""

    path = "/chat/completions"
    fields = "model stream stream_options messages tools max_tokens max_completion_tokens cache_control"
    overflow = "This model's maximum context length is 8192 tokens."
    closing_events = 3

    def prompt(self, body):
        blocks = blocks_of(*body.get("tools", ()), *body["messages"])
        return ([*blocks[:-1], (blocks[-1][0], blocks[-1][1] or "cache_control" in body)],)

    def signature(self, body, messages_before):
        """Claude's covers all that came before it."""
        if "anthropic/" not in self.name:
            return digest([self.name, next(_numbers)])
        return digest(
            [self.name, [block for block, _ in blocks_of(*body.get("tools", ()), *messages_before)]]
        )

    def check(self, body, headers):
        marks = json.dumps(body).count('"cache_control"')
        need(marks <= (4 if self.provider == "openrouter" else 0), "cache_control is not permitted")
        for tool in body.get("tools", ()):
            check_schema(tool["function"]["parameters"])
            self.check_name(tool["function"]["name"])
            need("gemini" not in self.name or "additionalProperties" not in str(tool), "unknown keyword")
        open_calls, last_role = [], None
        for index, message in enumerate(body["messages"]):
            role, content = message["role"], message["content"]
            need(content or message.get("tool_calls"), "empty message")
            if role == "tool":
                need(open_calls and open_calls.pop(0) == message["tool_call_id"], "orphan tool message")
                is_text = isinstance(content, str) or (marks and all("text" in part for part in content))
                need(is_text, "tool messages are text only")
                last_role = role
                continue
            need(not open_calls, "tool_calls must be followed by tool messages")
            if self.provider in ("llamacpp", "vllm"):
                need((last_role, role) != ("user", "user"), "Conversation roles must alternate")
            if "mistral" in self.name:
                need((last_role, role) != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
                for call in message.get("tool_calls", ()):
                    need(re.fullmatch("[A-Za-z0-9]{9}", call["id"]), "Tool call id must have a length of 9")
            last_role = role
            if "anthropic/" in self.name and "reasoning_details" in message:
                signature = self.signature(body, body["messages"][:index])
                need(
                    message["reasoning_details"][0]["signature"] == signature,
                    "bound to a different conversation",
                )
            if role == "assistant":
                open_calls = self.check_assistant(message, body)
            for part in content if isinstance(content, list) else ():
                need("gemini" not in self.name or part["type"] != "file", "Invalid content part type: file")
                if part["type"] != "text":
                    check_data_url(part["file"]["file_data"] if "file" in part else part["image_url"]["url"])
        need(not open_calls, "tool_calls must be followed by tool messages")

    def check_name(self, name):
        need("gemini" not in self.name or re.match("[A-Za-z_]", name), "Invalid function name")

    def check_assistant(self, message, body):
        fields = {"deepseek": "reasoning_content", "openrouter": "reasoning_details", "ollama": "reasoning"}
        own = fields.get(self.provider)
        need(set(message) <= {"role", "content", "tool_calls", own}, "unknown message field")
        need(message.get("tool_calls") != [], "empty tool_calls")
        if self.provider == "deepseek" and "tools" in body:
            need("reasoning_content" in message, "reasoning_content must be passed back")
        for detail in message.get("reasoning_details", ()):
            need(detail["signature"] in self.issued and detail["text"], "Invalid signature")
        calls = message.get("tool_calls", [])
        for call in calls:
            check_call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
            self.check_name(call["function"]["name"])
            need("gemini" in self.name or "extra_content" not in call, "unknown call field")
        if "gemini" in self.name and calls:
            signature = calls[0]["extra_content"]["google"]["thought_signature"]
            need(signature in [*self.issued, "skip_thought_signature_validator"], "Corrupted signature")
        return [call["id"] for call in calls]

    def events(self, say, body):
        deltas = [{"role": "assistant", "content": None}]
        sealed = self.signature(body, body["messages"])
        if say.thinking:
            self.issued.append(say.thinking if self.provider == "deepseek" else sealed)
            field = "reasoning_content" if self.provider == "deepseek" else "reasoning"
            deltas += [{field: each} for each in pieces(say.thinking)]
        if say.thinking and self.provider == "openrouter":
            fragments = [*({"text": each} for each in pieces(say.thinking)), {"signature": sealed}]
            deltas += [{"reasoning_details": [{"type": "reasoning.text", "index": 0} | f]} for f in fragments]
        deltas += [{"content": each} for each in pieces(say.text)]
        for index, (call_id, name, arguments) in enumerate(say.named_calls()):
            if "gemini" in self.name:
                signed = {"extra_content": {"google": {"thought_signature": sealed}}}
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                fragments = [call | (signed if say.thinking and not index else {})]
            else:
                fragments = [{"index": index, "id": call_id, "function": {"name": name}}]
                fragments += [{"index": index, "function": {"arguments": p}} for p in pieces(arguments)]
            deltas += [{"tool_calls": [fragment]} for fragment in fragments]
        yield from ({"choices": [{"delta": delta}]} for delta in deltas)
        reason = {"limit": "length", "filter": "content_filter"}.get(say.ending, "stop")
        yield {"choices": [{"delta": {}, "finish_reason": reason}]}
        total, read, written = self.tokens
        details = {
            "cached_tokens": read,
            "cache_write_tokens": written if self.provider == "openrouter" else 0,
        }
        usage = {"prompt_tokens": total, "completion_tokens": 7, "prompt_tokens_details": details}
        yield {"choices": [], "usage": usage}
        yield "[DONE]"


def fake_for(name):
    provider, _, model = name.partition("/")
    is_cloud = provider in ("azure", "bedrock", "vertex")
    if provider == "anthropic" or (is_cloud and "claude" in model):
        return Anthropic
    return (
        Responses if provider in ("openai", "azure") or (is_cloud and re.search(r"gpt-\d", model)) else Chat
    )
